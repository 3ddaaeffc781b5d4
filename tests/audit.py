"""Accounts for every problem of a run, from the files in its directory alone."""

import json
from collections import Counter
from pathlib import Path

import pyarrow.parquet as pq
import yaml
from mlflow import MlflowClient


def lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def audit(folder):
    """Of a run that ended on a checkpoint. Returns how many problems were trained, dropped and left open."""
    folder = Path(folder)
    summary, recipe = (
        json.loads((folder / "summary.json").read_text()),
        yaml.safe_load((folder / "config.yaml").read_text()),
    )
    steps = summary["steps"]
    ledger = json.loads((folder / f"checkpoints/step-{steps:06d}/state.json").read_text())["flow"]
    assert [line["step"] for line in lines(folder / "metrics.jsonl")] == list(range(steps + 1))

    nodes, dropped = pq.read_table(folder / "trees").to_pylist(), lines(folder / "dropped.jsonl")
    trained = [node for node in nodes if (node["tree"], node["node"]) == (0, 0)]
    assert {node["step"] for node in trained} == set(range(1, steps + 1))
    left = [entry["ticket"] for entry in ledger["open"]]
    assert sorted([*(row["group"] for row in trained + dropped), *left]) == list(range(ledger["issued"]))
    assert all(row["reason"] for row in dropped)

    names = Counter((row["epoch"], row["dataset"], row["problem_id"]) for row in trained + dropped)
    assert set(names.values()) == {1}
    problems = ledger["order"]["problems"]
    for epoch in range(min(left, default=ledger["issued"]) // problems):
        assert sum(name[0] == epoch for name in names) == problems
    ages = {node["step"] - 1 - version for node in nodes for version in node["versions"]}
    assert ages <= set(range(recipe["flow"]["max_staleness"] + 1))

    client, name = MlflowClient(summary["mlflow"]["uri"]), "reward/mean"
    history = client.get_metric_history(summary["mlflow"]["run_id"], name)
    assert sorted(each.step for each in history) == list(range(1, steps + 1))
    return {"trained": len(trained), "dropped": len(dropped), "open": len(left)}
