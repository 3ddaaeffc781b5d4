import io
import itertools
import queue

import pytest

from raypipe.commands.closing import closing_words
from raypipe.config.loading import load_recipe
from raypipe.reporting.display import Display, bottleneck
from raypipe.reporting.heartbeat import Heartbeat
from raypipe.store.directory import RunDirectory

STAGES = {"time/generation_s": 3, "time/tools_s": 1, "time/judging_s": 0, "time/evaluating_s": 0}
METRICS = STAGES | {
    "time/step_s": 10,
    "time/learn_s": 4,
    "time/wait_s": 6,
    "reward/mean": 0.5,
    "learner/nonfinite": 0,
}


@pytest.mark.parametrize(
    ("change", "stage"),
    [
        ({}, "generation"),
        ({"time/wait_s": 1, "time/learn_s": 8}, "learning"),
        ({"time/wait_s": 3, "time/learn_s": 7, "time/held_back_s": 7}, "learning"),
        ({"time/wait_s": 1, "time/learn_s": 2}, "publishing"),
        ({"time/tools_s": 9}, "tools"),
        ({"time/evaluating_s": 5, "time/blocked_s": 4}, "evaluation"),
        ({"time/evaluating_s": 10, "time/blocked_s": 1}, "generation"),
    ],
)
def test_the_bottleneck(change, stage):
    assert bottleneck(METRICS | change) == stage


def test_without_a_terminal_lines_are_plain():
    stream = io.StringIO()
    with Display(stream, steps=7) as display:
        display.note("[red]:smile:")
        display.step(1, METRICS)
    assert stream.getvalue() == "[red]:smile:\nstep 1/7  reward 0.50  0:01:00 left  bottleneck: generation\n"


def test_no_secret_reaches_the_stored_recipe(tmp_path):
    overrides = [
        "tracking.uri=postgresql://me:p@ss-one@db/x?sslpassword=ss-two&a=b",
        "data.test=[s3://id:ss/three@bucket/q]",
    ]
    RunDirectory(str(tmp_path)).write_config(load_recipe("quickstart", overrides))
    stored = load_recipe(str(tmp_path / "config.yaml"))
    assert stored.tracking.uri == "postgresql://***@db/x?sslpassword=***&a=b"
    assert stored.data.test == ["s3://***@bucket/q"]


def test_the_closing_words_claim_only_what_the_interval_shows():
    gains = {
        "em_gain": {"mean": 0.1, "low": -0.1, "high": 0.3},
        "f1_gain": {"mean": 0.2, "low": 0.1, "high": 0.3},
    }
    history = [{"step": 0, "em": 0.4, "f1": 0.5}, {"step": 9, "n": 50, "em": 0.5, "f1": 0.7} | gains]
    summary = {"steps": 9, "seconds": 60, "eval": history, "dir": "d", "dropped": {}, "mlflow": {"uri": "u"}}
    words = closing_words(summary, load_recipe("quickstart"), "quickstart")
    assert "0.400 -> 0.500  no clear change" in words
    assert "0.500 -> 0.700  improved" in words


def test_a_log_gets_few_lines_of_progress_and_is_never_silent_for_long():
    now, stream = [0], io.StringIO()
    display, said = Display(stream, steps=7, clock=lambda: now[0]), {}
    for now[0] in range(1, 36_001):
        if now[0] <= 20:
            display.progress(f"update {now[0]}")
        elif now[0] == 21:
            display.progress("")
            display.step(1, METRICS)
        display.heartbeat.beat()
        if stream.tell():
            said[now[0]] = stream.getvalue()
            stream.seek(stream.truncate(0))
    assert list(said)[:6] == [6, 12, 18, 21, 33, 45]
    assert (said[12], said[33]) == ("update 12\n", "Still going after 0:00:33. Working on step 2\n")
    early = [second for second in said if second < 700]
    assert max(after - before for before, after in itertools.pairwise(early)) <= 15
    assert len(said) < 300  # in ten hours


def test_the_heartbeat_speaks_while_the_main_thread_waits():
    lines, times = queue.Queue(), itertools.count(step=20)
    with Heartbeat(lines.put, "Starting Ray", lambda: next(times)):
        assert lines.get(timeout=60).endswith("Starting Ray")
