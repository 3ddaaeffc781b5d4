"""The blocks that a page's tabs are made of, as plain values for page.js to draw."""

from collections.abc import Sequence
from typing import Any

from raypipe.reporting.viewing import charts
from raypipe.reporting.viewing.trees import explored, sample_groups
from raypipe.store.stored import StoredRun

Block = dict[str, Any]
Headline = tuple[str, str, str]  # a name, a value and a remark


def charts_block(
    title: str, found: list[charts.Chart], note: str, shaded: Sequence[tuple[int, int]] = ()
) -> Block | None:
    """Return a block of charts. Each pair in `shaded` is the first and the last of some steps to shade."""
    block = {"kind": "charts", "title": title, "note": note, "charts": found, "shaded": list(shaded)}
    return block if found else None


def table_block(title: str, rows: list[list[str]]) -> Block | None:
    return {"kind": "table", "title": title, "rows": rows} if len(rows) > 1 else None


def headlines_block(headlines: list[Headline], title: str = "") -> Block | None:
    return {"kind": "figures", "title": title, "figures": headlines} if headlines else None


def notes_block(lines: list[str], leads: int = 1) -> Block | None:
    """Return a block of sentences, of which the first `leads` stand out."""
    return {"kind": "notes", "lines": lines, "leads": leads} if lines else None


def explorer_block(runs: dict[str, StoredRun], max_groups: int, steps: Sequence[int] = ()) -> Block | None:
    """Return the tree explorer, with a sample of up to `max_groups` groups from each run."""
    groups, total = [], 0.0
    for name, run in runs.items():
        groups += explored(run, sample_groups(run, max_groups, steps), name)
        total += sum(line.get("rollout/groups", 0) for line in run.metrics().values())
    return {"kind": "explorer", "groups": groups, "total": total} if groups else None
