from dataclasses import replace

from raypipe.evaluation.history import changes, history_entry, left_out_warning
from raypipe.evaluation.metrics import REWARD
from raypipe.evaluation.predictions import Prediction

ROWS = [Prediction("d", "", f"q{n}", [], reward=reward) for n, reward in enumerate([1, 1, 0, 0])]


def ends(before, after):
    return history_entry(0, before, None, [REWARD]), history_entry(5, after, before, [REWARD])


def test_a_reward_that_is_missing_at_one_end_counts_at_neither():
    first, last = ends(ROWS, [*ROWS[:3], replace(ROWS[3], reward=None, reward_error="it raised")])
    (change,) = changes(first, last, [REWARD])[0].of_metrics
    assert (change.ends(), last["reward_gain"]["mean"]) == ("0.667 → 0.667", 0)
    assert left_out_warning(first, last) == (
        "At step 5, 1 of 4 questions got no reward. "
        "A question with no reward is left out of the mean reward, but keeps its other scores."
    )


def test_ends_with_no_question_in_common_show_no_change():
    failed = [replace(each, error="down") for each in ROWS]
    first, last = ends([*ROWS[:2], *failed[2:]], [*failed[:2], *ROWS[2:]])
    assert changes(first, last, [REWARD])[0].of_metrics == []
    assert left_out_warning(first, last).count("2 of 4 questions failed") == 2
