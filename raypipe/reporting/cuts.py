"""Warnings that a step's episodes were cut short, or left out."""

from collections.abc import Mapping

_MIN_SHARE = 0.1  # A few unusually long results are no reason to change a recipe.


def cut_warning(metrics: Mapping[str, float]) -> str | None:
    """Return a warning if a step's metrics show that many observations were cut."""
    cut, calls = metrics.get("rollout/truncated_observations", 0), metrics.get("rollout/tool_calls", 0)
    if not cut or cut < _MIN_SHARE * calls:
        return None
    return (
        f"{cut:.0f} of {max(cut, calls):.0f} tool results were cut, so the agent did not see all of them. "
        "Raise env.max_observation_tokens, and env.max_context_tokens to make room."
    )


def failure_warning(metrics: Mapping[str, float]) -> str | None:
    """Return a warning if a step left out any episodes of an existing agent."""
    if not (failed := metrics.get("rollout/failed_episodes")):
        return None
    return f"{failed:g} of the agent's episodes failed, and were not trained. run.log says why."
