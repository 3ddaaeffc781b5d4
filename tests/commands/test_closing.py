from raypipe.commands.closing import closing_words
from raypipe.config.loading import load_recipe
from tests.reporting.viewing.test_summary import answered, store


def closing(*arguments, **more):
    return closing_words(store(*arguments, **more), load_recipe("quickstart"), "quickstart")


def test_with_failed_questions_both_ends_are_on_the_rest(tmp_path):
    ends = answered(range(70)), answered(range(80), failed=range(150, 200))
    words = closing(tmp_path, *ends)
    assert "On 150 held-out test questions" in words and "0.467 -> 0.533  improved: +0.067" in words
    assert "Warning: At step 2, 50 of 200 questions failed. Both ends leave" in words
    assert "on different questions" in closing(tmp_path, *ends, is_old=True)


def test_a_dataset_that_fell_is_not_hidden_by_the_pooled_rise(tmp_path):
    before = answered(range(20), range(100), "easy") + answered(range(30), range(50), "hard")
    after = answered(range(80), range(100), "easy") + answered(range(10), range(50), "hard")
    pooled, _, hard = closing(tmp_path, before, after).partition("On the 50 of hard:")
    assert "0.333 -> 0.600  improved" in pooled and "0.600 -> 0.200  got worse" in hard
