"""What a run exports to Prometheus, where each name starts with ray_raypipe_ and has the label `run`."""

import os
import threading
import time
import weakref
from collections.abc import Mapping

import ray
from ray.util.metrics import Gauge, Histogram

_GAUGES = {
    "step": ("Steps trained.", ()),
    "queue_groups": ("Groups admitted and not yet trained.", ("state",)),
    "staleness": ("Versions between a group's oldest token and the weights that it trained.", ("statistic",)),
    "tokens_per_second": ("Tokens sampled, and tokens trained, over the last step.", ("role",)),
    "idle_share": ("The share of the last step that a role had nothing to do.", ("role",)),
    "generators": ("The size of the generator pool.", ("state",)),
    "groups_lost": ("Groups so far whose work was thrown away.", ("fate",)),
    "activity": ("1 for what a role is doing now.", ("role", "doing")),
}
_EXPORT_EVERY_S = int(os.environ.get("RAY_metrics_report_interval_ms", "10000")) / 2000  # noqa: SIM112
_LATENCY_BOUNDS_S = [0.005, 0.02, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60]


class Metrics:
    """One process's Prometheus metrics for a run. A background thread exports the gauges."""

    def __init__(self, run: str) -> None:
        self._run = {"run": run}
        self._gauges = {
            name: Gauge(f"raypipe_{name}", about, ("run", *labels))
            for name, (about, labels) in _GAUGES.items()
        }
        self._latency = Histogram(
            "raypipe_tool_latency_seconds", "A tool call, with its retries.", _LATENCY_BOUNDS_S, ("run",)
        )
        self._values: dict[tuple[str, frozenset[tuple[str, str]]], float] = {}
        threading.Thread(target=_keep_exporting, args=(weakref.ref(self),), daemon=True).start()

    def set(self, name: str, value: float, **labels: str) -> None:
        self._values[name, frozenset(labels.items())] = value

    def export(self) -> None:
        for (name, labels), value in self._values.copy().items():
            self._gauges[name].set(value, self._run | dict(labels))

    def tool_call(self, seconds: float) -> None:
        self._latency.observe(seconds, self._run)

    def step(self, step: int, metrics: Mapping[str, float]) -> None:
        """Set the gauges from the metrics of a trained step."""
        seconds = metrics["time/step_s"]
        self.set("step", step)
        self.set("tokens_per_second", metrics["rollout/generated_tokens"] / seconds, role="generator")
        self.set("tokens_per_second", metrics["learner/packed_tokens"] / seconds, role="learner")
        self.set("idle_share", min(1, metrics["time/held_back_s"] / seconds), role="generator")
        self.set("idle_share", metrics["time/wait_s"] / seconds, role="learner")
        for statistic in ("mean", "max"):
            self.set("staleness", metrics[f"flow/staleness_{statistic}"], statistic=statistic)
        for fate in ("dropped", "reissued", "stale"):
            self.set("groups_lost", metrics[f"flow/{fate}"], fate=fate)


def _keep_exporting(alive: "weakref.ref[Metrics]") -> None:
    """Export the gauges twice for each of Ray's reports, since it forgets a gauge that is not set again."""
    while ray.is_initialized() and (metrics := alive()):
        metrics.export()
        del metrics
        time.sleep(_EXPORT_EVERY_S)


class Activity:
    """A reporter of what a role is doing, to a gauge and to its actor's log on Ray's dashboard."""

    def __init__(self, run: str, role: str) -> None:
        self._metrics, self._role = Metrics(run), role
        self._doing: str | None = None

    def __call__(self, doing: str, detail: object = "", is_logged: bool = True) -> None:
        if doing == self._doing:
            return
        if self._doing:
            self._metrics.set("activity", 0, role=self._role, doing=self._doing)
        self._metrics.set("activity", 1, role=self._role, doing=doing)
        self._doing = doing
        if is_logged:
            print(f"{self._role}: {doing} {detail}".rstrip(), flush=True)
