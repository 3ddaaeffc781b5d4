from hypothesis import given
from hypothesis import strategies as st

from raypipe.flow.evaluation import Assignment, EvaluationQueue


@given(st.integers(0, 120), st.sets(st.integers(0, 119), max_size=3), st.randoms())
def test_each_row_is_answered_once_and_only_a_deadly_one_is_given_up(problems, deadly, rng):
    """A crash ends all of a generator's chunks, so an innocent row could be blamed with the deadly one."""
    queue, running, answered, given_up = EvaluationQueue(problems, 4, 2), [], [], []
    while running or not queue.is_empty:
        running += queue.deal(rng.sample("abc", rng.randint(1, 3)))
        name = rng.choice(running)[0]
        own = [each for holder, each in running if holder == name]
        assert sum(len(each.rows) for each in own) <= 8
        has_crashed = any(row in deadly for each in own for row in each.rows)
        for each in own if has_crashed else own[:1]:
            running.remove((name, each))
            if not queue.returned(name, each, has_crashed):
                (given_up if has_crashed else answered).extend(each.rows)
    assert sorted(given_up) == sorted(row for row in deadly if row < problems)
    assert sorted(answered + given_up) == list(range(problems))


def test_a_small_evaluation_is_spread_evenly_and_a_large_one_is_dealt_as_generators_have_room():
    small = EvaluationQueue(6, 64, 3).deal("abc")
    assert [(name, *each.rows) for name, each in small] == list(zip("abcabc", range(6), strict=True))
    queue = EvaluationQueue(9000, 8, 2)
    dealt = queue.deal("ab")
    assert [(name, len(each.rows)) for name, each in dealt] == [("a", 8), ("b", 8)] * 2
    queue.returned(*dealt[1])
    assert queue.deal("ab") == [("b", Assignment(range(32, 40)))]


def test_two_unlucky_crashes_cost_no_problem():
    (retry,) = Assignment(range(1)).after_crash()
    assert [each.rows for each in retry.after_crash()] == [range(1)]
