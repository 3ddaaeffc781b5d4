"""Figures as plain text, in columns."""

from collections.abc import Container, Sequence

from raypipe.evaluation.metrics import LABELS

_DECIMALS = {"generated_tokens": 1, "tool_calls": 2}


def shown_names(names: Container[str]) -> list[str]:
    """Accuracy repeats the judged share, the exact match or pass@1, so it needs no row."""
    return [name for name in LABELS if name in names and name != "accuracy"]


def write_estimate(name: str, mean: float, low: float, high: float, sign: str = "") -> str:
    form = f"{sign}.{_DECIMALS.get(name, 3)}f"
    return f"{mean:{form}} ({low:{form}} to {high:{form}})"


def lay_out_table(rows: Sequence[Sequence[str]]) -> str:
    """A cell may come from a user's file, and must not steer the terminal."""
    rows = [["".join(c if c.isprintable() else " " for c in cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
