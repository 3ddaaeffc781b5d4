import io

import pytest

from raypipe.commands.closing import closing_words
from raypipe.config.loading import load_recipe
from raypipe.reporting.display import Display, bottleneck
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
