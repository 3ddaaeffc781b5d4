"""Where a run's time and its sampled tokens went."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from raypipe.reporting.display import bottleneck
from raypipe.reporting.viewing.blocks import Block, Headline, headlines_block, notes_block, table_block
from raypipe.reporting.viewing.charts import seconds_by_role
from raypipe.store.stored import StoredRun

Line = dict[str, float]

_REASONS = {
    "learning": "Learning took {learn:.0%} of the steps' time.",
    "publishing": "Publishing weights and saving checkpoints took {publish:.0%} of the steps' time.",
    "evaluation": "{waited}, mostly while evaluations kept the generators from sampling.",
    "generation": "{waited}, and groups spent longest being generated.",
    "tools": "{waited}, and groups spent longest in tools or the environment.",
    "judging": "{waited}, and groups spent longest being scored.",
}
_UNTRAINED = {"skipped": "skipped", "stale": "too stale", "redrawn": "redrawn", "dropped": "dropped"}


def time_blocks(run: StoredRun) -> list[Block | None]:
    """Return the bottleneck, and the tables that account for all of a run's time and sampled tokens."""
    parts, steps = timeline(run), _steps([run])
    whole = sum(parts.values())
    rows = [[name, f"{s:,.1f}", f"{s / whole:.0%}"] for name, s in parts.items() if round(s, 1)]
    rows += [["the whole run", f"{whole:,.1f}", "100%"]] if rows else []
    return [
        notes_block(_bottleneck_in_words(steps, parts) if steps else []),
        headlines_block(costs([run])),
        table_block("Where the time went", [["", "seconds", "share"], *rows]),
        table_block("Where the sampled tokens went", _token_rows(steps)),
    ]


def timeline(run: StoredRun) -> dict[str, float]:
    """Split all of a run's seconds, over all its launches, into parts that do not overlap."""
    summary, steps = run.summary, _steps([run])
    stamps = {
        step: line["time/elapsed_s"] for step, line in run.metrics().items() if "time/elapsed_s" in line
    }
    whole = summary.get("seconds", 0)
    if summary.get("job") == "eval":
        return {"start-up and evaluation": whole}
    learner = _seconds(steps, "learner")
    in_steps, start = sum(learner.values()), stamps.pop(0, 0)
    end = max(in_steps, *stamps.values()) if stamps else start + in_steps
    start = min(start, end - in_steps)  # The driver may stamp step 0 after the learner has begun step 1.
    was_restarted = summary.get("rollbacks") or summary.get("launches", 1) > 1
    between = "restarts, and steps that were rolled back" if was_restarted else "recording the steps"
    tail = (
        "the last evaluation and checkpoint" if summary.get("status") == "finished" else "after the last step"
    )
    # A rollback to before step 0 discards its stamp, so the first start cannot be told from what followed.
    began_again = any(each["to"] is None for each in summary.get("rollbacks", []))
    head = "start-up, and all before the run began again" if began_again else "start-up and any warm start"
    return {
        head: start,
        **learner,
        between: max(0, end - start - in_steps),
        tail: max(0, whole - end),
    }


def costs(runs: Sequence[StoredRun]) -> list[Headline]:
    """Return headlines on the runs' steps: their pace, the generators' work, and what was saved or wasted."""
    if not (steps := _steps(runs)):
        return []
    total = _summed(steps)
    seconds, packed, unshared = (
        total["time/step_s"],
        total["learner/packed_tokens"],
        total["learner/path_tokens"],
    )
    (_, sampling), *idle = _seconds(steps, "generators").items()
    evaluating = sum(min(line["time/step_s"], line.get("time/evaluating_s", 0)) for line in steps)
    staleness, oldest = ([line[f"flow/staleness_{name}"] for line in steps] for name in ("mean", "max"))
    flat = sum(line["rollout/flat_groups"] * line["rollout/groups"] for line in steps)
    groups = total["rollout/groups"]
    return [
        ("a step", f"{seconds / len(steps):.1f} s", f"the mean of {len(steps):,}"),
        (
            "generators sampling",
            f"{sampling / seconds:.0%}",
            ", ".join(f"{value / seconds:.0%} {name}" for name, value in idle),
        ),
        ("evaluation running", f"{evaluating / seconds:.0%}", "beside the steps"),
        ("staleness", f"{fmean(staleness):.2f}", f"at most {max(oldest):g}"),
        ("groups that taught nothing", f"{flat / groups:.0%}", f"{flat:,.0f} of {groups:,.0f} trained"),
        (
            "tokens saved by sharing",
            f"{1 - packed / unshared:.0%}" if unshared else "-",
            f"{packed:,.0f} of {unshared:,.0f} computed",
        ),
    ]


def bottleneck_of(runs: Sequence[StoredRun]) -> str | None:
    """Return the stage that limited the runs' steps, or None if they have none."""
    return bottleneck(_summed(steps)) if (steps := _steps(runs)) else None


def _steps(runs: Sequence[StoredRun]) -> list[Line]:
    return [line for run in runs for _, line in sorted(run.metrics().items()) if "time/step_s" in line]


def _summed(steps: Sequence[Line]) -> Counter[str]:
    total = Counter[str]()
    for line in steps:
        total.update({name: value for name, value in line.items() if value is not None})
    return total


def _seconds(steps: Sequence[Line], role: str) -> Counter[str]:
    return _summed([seconds_by_role(line)[role] for line in steps])


def _bottleneck_in_words(steps: Sequence[Line], parts: dict[str, float]) -> list[str]:
    total, learner = _summed(steps), _seconds(steps, "learner")
    learn, wait, publish = (seconds / total["time/step_s"] for seconds in learner.values())
    waited, stage = f"The learner waited for groups for {wait:.0%} of the steps' time", bottleneck(total)
    lines = [
        f"The bottleneck is {stage}.",
        _REASONS[stage].format(learn=learn, publish=publish, waited=waited),
    ]
    [(usual, count)] = Counter(bottleneck(_summed([line])) for line in steps).most_common(1)
    if usual != stage and count > len(steps) / 2:
        lines.append(f"That is due to a few long steps. In {count:,} of the {len(steps):,}, it was {usual}.")
    if stage == "generation" and total["time/evaluating_s"] and "time/blocked_s" not in total:
        lines.append("This run did not record how long evaluations delayed sampling, so that counts too.")
    if (longest := max(parts, key=lambda name: parts[name])) not in learner:
        share = parts[longest] / sum(parts.values())
        lines.append(f"The largest part of the run, {share:.0%}, lies outside the steps: {longest}.")
    return lines


def _token_rows(steps: Sequence[Line]) -> list[list[str]]:
    """Return a table of the tokens that taught something, and of those that did not."""
    total, last = _summed(steps), steps[-1] if steps else {}
    trained, flat = total["rollout/generated_tokens"], total["rollout/flat_tokens"]
    if not (spent := max(trained, last.get("spent/generated_tokens", 0))):
        return []
    parts: dict[str, float] = {"groups that were trained": trained}
    if all("rollout/flat_tokens" in line for line in steps):  # The first release did not count them.
        parts = {
            "groups that taught something": trained - flat,
            "groups that taught nothing, since their rewards were all equal": flat,
        }
    fates = ", ".join(
        f"{n:,.0f} {word}" for key, word in _UNTRAINED.items() if (n := last.get(f"flow/{key}"))
    )
    parts["groups that were never trained" + (f" ({fates})" if fates else "")] = spent - trained
    return [["", "tokens", "share"], *([name, f"{n:,.0f}", f"{n / spent:.0%}"] for name, n in parts.items())]
