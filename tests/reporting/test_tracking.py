import shutil
import sqlite3
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from mlflow import MlflowClient, MlflowException
from mlflow.artifacts import load_dict
from mlflow.utils.validation import _validate_metric

from raypipe.config.recipe import TrackingConfig
from raypipe.reporting import tracking
from raypipe.reporting.labels import Label
from raypipe.reporting.mlflow_names import MlflowNames
from raypipe.reporting.traces import Span, Trace
from raypipe.util.errors import InputError
from tests.waiting import eventually


def test_what_an_outage_held_back_is_sent_once_it_is_over(monkeypatch):
    """Neither an outage nor an `@` in a metric's name may stop training or lose a value."""
    monkeypatch.setattr(tracking, "_RETRY_S", 0.01)
    tracker = tracking.Tracker(TrackingConfig())
    tracker.start(Label("run", {}, {}))
    with monkeypatch.context() as outage:
        outage.setattr(MlflowClient, "log_batch", lambda *_, **__: 1 / 0)
        for step in (1, 2, 2):
            tracker.log(step, {"pass@1": step / 4})
        eventually(lambda: tracker.is_behind, "the failure", 30)
    tracker.end("finished", None)
    history = MlflowClient(tracker.uri).get_metric_history(tracker.run_id, "pass_1")
    assert ([(each.step, each.value) for each in history], tracker.is_behind) == (
        [(1, 0.25), (2, 0.5)],
        False,
    )


def tracked(label, *steps, earlier_id=None):
    tracker = tracking.Tracker(TrackingConfig())
    tracker.start(label, earlier_id)
    for step, metrics in enumerate(steps):
        tracker.log(step, metrics)
    tracker.end("finished", None)
    return MlflowClient(tracker.uri).get_run(tracker.run_id)


def test_every_dataset_keeps_its_own_value_under_a_name_that_can_be_read():
    names = {"问答": "问答", "数学": "数学", "Cafe\u0301": "Café", "nq.v1": "nq_v1", "": "_"}
    names |= {"c++": "c__", "c##": "c__-2", "दिल": "द_ल", "दाल": "द_ल-2"}
    metrics = {f"test/{name}/em": float(number) for number, name in enumerate(names)}
    expected = {f"test/{name}/em": number for number, name in enumerate(names.values())}
    run = tracked(Label("run", {}, {}), metrics)
    assert run.data.metrics == expected
    assert (
        tracked(Label("run", {}, {}), metrics, metrics, earlier_id=run.info.run_id).data.metrics == expected
    )


def test_a_plug_ins_option_may_have_any_name():
    params = {"reward.options.pass@1": 1, "reward.options.pass+1": 2, "run.seed": 3}
    run = tracked(Label("run", {}, params))
    assert run.data.params == {"reward.options.pass_1": "1", "reward.options.pass_1-2": "2", "run.seed": "3"}
    resumed = tracked(Label("run", {}, params | {"run.seed": 4}), earlier_id=run.info.run_id)
    assert {name: value for name, value in resumed.data.tags.items() if "changed" in name} == {
        "changed.run/seed": "4"
    }


def test_a_key_reaches_no_tag_parameter_artifact_or_trace(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", key := "sk-4f9a8b7c6d5e")
    tracker = tracking.Tracker(TrackingConfig(experiment="keys"))
    tracker.start(Label("run", {}, {"header": f"a {key}"}))
    tracker.attach("report.json", {"errors": [f"b {key}"]})
    tracker.trace(Trace(Span("episode", "AGENT", 1, 2, {"question": f"c {key}"}, {"answer": key}), [], {}))
    tracker.end("failed", f"d {key}")
    client = MlflowClient(tracker.uri)
    run = client.get_run(tracker.run_id)
    (trace,) = client.search_traces(locations=[run.info.experiment_id])
    report = load_dict(f"{run.info.artifact_uri}/report.json")
    sent = run.data.params["header"], *report["errors"], trace.info.request_preview, run.data.tags["error"]
    assert sent == ("a ***", "b ***", "c ***", "d ***")
    assert trace.data.spans[0].outputs == {"answer": "***"}


def test_a_stores_error_reaches_a_programs_own_log_handler_masked(monkeypatch, caplog):
    def refuse(*_):
        raise MlflowException.invalid_parameter_value("refused by postgresql://me:hunter22@db/x")

    monkeypatch.setattr(MlflowClient, "log_text", refuse)
    monkeypatch.setattr(MlflowClient, "set_tag", refuse)
    tracker = tracking.Tracker(TrackingConfig(experiment="handlers"))
    tracker.start(Label("run", {}, {}))
    tracker.attach("report.html", "text")
    tracker.tag("name", "value")
    tracker.end("finished", None)
    assert (caplog.text.count("postgresql://***@db/x"), "hunter22" in caplog.text) == (2, False)


@settings(max_examples=40)
@given(
    st.lists(st.text("a./_-2@é问 \u093f") | st.text("a/.").map(lambda end: "a" * 228 + end), unique=True),
    st.sampled_from(["", ".:"]),
)
def test_different_names_stay_different_and_pass_mlflows_own_check(names, also_keep):
    given_names = list(map(MlflowNames(also_keep), names))
    assert len(set(given_names)) == len(names)
    for name in given_names:
        _validate_metric(name, 0.0, 0, 0)


def test_a_store_that_a_newer_mlflow_has_converted_is_explained(tmp_path):
    config = TrackingConfig(uri=f"sqlite:///{tmp_path}/ours.db")
    MlflowClient(config.uri).search_experiments()
    with closing(sqlite3.connect(shutil.copy(tmp_path / "ours.db", tmp_path / "newer.db"))) as newer, newer:
        newer.execute("UPDATE alembic_version SET version_num = 'from_the_future'")
    with pytest.raises(InputError, match="If a newer MLflow has used it, upgrade MLflow here too"):
        tracking.Tracker(TrackingConfig(uri=f"sqlite:///{tmp_path}/newer.db")).start(Label("run", {}, {}))
