import itertools

import pytest

from raypipe.flow.scaling import FairShare, PoolScaler


def settle(sampling_s, learning_s, start, fewest=1, most=16):
    """The pool's size after each step, where n generators sample a batch in 1/n of the time."""
    scaler, sizes = PoolScaler(fewest, most, window_s=1), [start]
    for _ in range(30):
        sampling = sampling_s / sizes[-1]
        step = max(sampling, learning_s)
        sizes.append(scaler.size_after(step, step - learning_s, step - sampling, ready=sizes[-1], starting=0))
    return sizes


@pytest.mark.parametrize(("sampling_s", "start"), list(itertools.product([5, 25, 60, 95], [1, 16])))
def test_the_pool_settles_near_the_size_that_just_feeds_the_learner(sampling_s, start):
    sizes = settle(sampling_s, 10, start)
    assert len(set(sizes[-10:])) == 1
    assert 0.8 * sampling_s / 10 <= sizes[-1] <= 1.25 * sampling_s / 10 + 1


def test_the_pool_keeps_within_its_bounds():
    assert max(settle(1000, 1, 2, fewest=2, most=5)) == 5
    assert min(settle(1, 1000, 5, fewest=2, most=5)) == 2


def test_nothing_changes_within_a_window_or_while_help_is_on_its_way():
    scaler = PoolScaler(1, 8, window_s=25)
    assert [scaler.size_after(10, 9, 0, ready=1, starting=0) for _ in range(3)] == [1, 1, 2]
    assert scaler.size_after(100, 90, 0, ready=1, starting=1) == 2
    assert scaler.size_after(100, 0, 50, ready=1, starting=1) == 1  # It is no longer needed.


def test_work_is_shared_among_those_that_ask():
    shares = FairShare()
    for name in ("old", "new"):
        shares.asks(name, until=0)
    assert [shares.allowance(held, available=8, leased=4, now=1) for held in (4, 0)] == [2, 6]
    shares.asks("old", until=9)
    assert shares.allowance(4, available=8, leased=4, now=9) == 8
