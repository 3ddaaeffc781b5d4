"""What each release stored is listed."""

import json

from tests.command import result_of
from tests.release import pin


def test_each_run_and_evaluation_is_listed_with_its_own_numbers(stored):
    runs, evaluations = result_of("runs")["runs"], result_of("runs", "evals")["runs"]
    assert ({run["name"] for run in runs}, len(evaluations)) == (set(pin.RUNS), 2)
    for run in runs + evaluations:
        summary = json.loads((stored / run["dir"] / "summary.json").read_text())
        assert (run["status"], run["steps"], run["error"]) == ("finished", summary["steps"], None)
        assert run["metric"]["value"] == summary["eval"][-1][run["metric"]["name"]]
