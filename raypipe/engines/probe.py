"""Checks that a weight update has taken effect, by comparing the engine's output with the learner's.

Comparing tensors is not enough: an engine may compute from a packed copy of a weight that it never refreshed.
"""

from statistics import fmean
from typing import TYPE_CHECKING

from raypipe.protocols.engine import Probe
from raypipe.util.errors import RunError

if TYPE_CHECKING:
    from raypipe.models.tokenizer import Tokenizer

PROBE_TEXT = (
    "Where was the author of this book born? <search> author birthplace </search> "
    "She was born in a small town by the river. <answer> a small town </answer>"
)
_MIN_GAP_GROWTH = 1e-4


def probe_ids(tokenizer: "Tokenizer", context: int) -> list[int]:
    """Return the tokens of the probe's sentence that fit in a context of this length."""
    return tokenizer.encode(PROBE_TEXT)[: context - 1]


class UpdateCheck:
    """A check of successive weight updates, which remembers the engine's previous scores."""

    def __init__(self) -> None:
        self._last_scores: list[float] | None = None
        self._last_gap = 0.0

    def verify(self, version: int, probe: Probe, scores: list[float]) -> None:
        """Raise RunError if the engine's `scores` are far from the learner's, or have gone stale.

        `scores` must be computed with no other request in the batch.
        """
        gap = fmean(abs(ours - theirs) for ours, theirs in zip(scores, probe.logprobs, strict=True))
        print(
            f"Loaded weights {version}. Log-probabilities differ from the learner's by {gap:.3g} a token.",
            flush=True,
        )
        # A tiny step may leave the engine's scores unchanged, but then the gap cannot grow this much.
        is_stale = scores == self._last_scores and gap > 3 * self._last_gap + _MIN_GAP_GROWTH
        if is_stale or not gap <= probe.max_gap:
            symptom = "are as before, and differ" if is_stale else "differ"
            raise RunError(
                f"Weights {version} have not taken effect in the engine: its log-probabilities {symptom} "
                f"from the learner's by {gap:.3g} a token. Nothing was sampled from them. If the model has "
                "diverged, lower learner.lr. If they are a checkpoint's, model.name must be the model that "
                "was trained. Otherwise try the other generator.engine, or allow more rounding with "
                "learner.max_first_gap."
            )
        if scores != self._last_scores:
            self._last_scores, self._last_gap = scores, gap
