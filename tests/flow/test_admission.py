import itertools
import random
import sys
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.config.roles import FlowConfig
from raypipe.flow.admission import Admission, Result
from raypipe.flow.ledger import State
from raypipe.flow.order import Order
from raypipe.util.errors import RunError


def admission(size=2, staleness=1, steps=100, tickets=None, **settings):
    return Admission(FlowConfig(groups_per_step=size, max_staleness=staleness, **settings), steps, tickets)


def lease_all(flow, now=0):
    return list(iter(lambda: flow.lease(now), None))


def finish(flow, leases, size=1):
    return [flow.complete(lease, Result(lease.min_version, size)) for lease in leases]


def train(flow):
    batch = flow.batch()
    assert batch
    flow.advance()
    return batch


@pytest.mark.parametrize("staleness", [0, 1, 3])
def test_work_is_admitted_up_to_the_bound(staleness):
    flow = admission(4, staleness)
    leases = lease_all(flow)
    assert len(leases) == (staleness + 1) * 4
    finish(flow, leases)
    assert flow.batch() == [0, 1, 2, 3]
    assert lease_all(flow) == []  # The weights of that batch are not out yet.
    flow.advance()
    assert [lease.min_version for lease in lease_all(flow)] == [1] * 4


def test_a_stale_group_is_sampled_again_and_then_waited_for():
    flow = admission(size=1)
    slow, quick = lease_all(flow)
    for _ in range(2):
        finish(flow, [quick])
        train(flow)
        (quick,) = lease_all(flow)
    finish(flow, [slow, quick])
    assert train(flow) == [quick.ticket]
    again, quick = lease_all(flow)
    assert (again.ticket, again.attempt, again.min_version, flow.counts["stale"]) == (slow.ticket, 2, 3, 1)
    finish(flow, [quick])
    train(flow)
    finish(flow, lease_all(flow))
    assert flow.batch() is None
    finish(flow, [again])
    assert train(flow) == [slow.ticket]


def test_an_expired_lease_is_reissued_and_its_late_result_ignored():
    flow = admission(1, 0, lease_s=10)
    (first,) = lease_all(flow)
    flow.expire(9)
    assert lease_all(flow) == []
    flow.expire(10)
    (second,) = lease_all(flow, now=10)
    flow.fail(first, "late", retry=False)
    assert finish(flow, [first, second, second]) == [False, True, False]


def test_with_half_discarded_synchronous_training_goes_on():
    """A discarded group that kept its place in the batch would deadlock a run at staleness 0."""
    flow, trained = admission(4, staleness=0, steps=30), []
    while (batch := flow.batch()) != []:
        trained += train(flow) if batch else []
        for lease in lease_all(flow):
            flow.fail(lease, "down") if lease.ticket % 2 else finish(flow, [lease])
    assert trained == list(range(0, 240, 2))
    assert (flow.ledger.dropped[1], flow.ledger.state(1), flow.ledger.state(2)) == (
        "down",
        State.DROPPED,
        State.TRAINED,
    )


@pytest.mark.parametrize("tickets", [None, 3])
def test_with_all_discarded_the_failure_is_explained(tickets):
    """A run whose every group fails must stop with the cause, and not go on issuing work for ever."""
    flow = admission(4, staleness=0, tickets=tickets)
    while leases := lease_all(flow):
        assert flow.ledger.issued < 100
        for lease in leases:
            flow.fail(lease, "the search is down")
    with pytest.raises(RunError, match=r"all dropped.*the search is down"):
        flow.batch()


def test_quick_failures_do_not_end_a_run_whose_slow_groups_succeed():
    flow = admission(64, staleness=0)
    leases = lease_all(flow)
    for lease in leases[:40]:
        flow.fail(lease, "too long", retry=False)
    assert flow.batch() is None
    finish(flow, leases[40:])
    finish(flow, lease_all(flow))
    assert len(flow.batch()) == 64


def test_the_byte_bound_holds_work_back_but_never_the_batch_being_assembled():
    """With no backpressure, groups that wait for a slow learner would fill the memory."""
    flow = admission(3, staleness=9, max_queue_bytes=100)
    for _ in range(5):
        while lease := flow.lease(0):
            finish(flow, [lease], size=1000)
        assert len(flow.ledger.open) == len(train(flow)) == 3


@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(0, 3), st.integers(4, 30))
def test_every_problem_is_trained_once_or_dropped_and_never_too_stale(seed, size, staleness, tickets):
    rng, flow = random.Random(seed), admission(size, staleness, 1000, tickets, attempts=2)
    flying, oldest, batches = [], {}, []
    for _ in range(5000):
        event = rng.random()
        if event < 0.4 and (lease := flow.lease(0)):
            flying.append(lease)
        elif event < 0.7 and flying:
            lease = flying.pop(rng.randrange(len(flying)))
            if lease.ticket and rng.random() < 0.2:
                flow.fail(lease, "down")
            else:
                oldest[lease.ticket] = rng.randint(lease.min_version, flow.version)
                flow.complete(lease, Result(oldest[lease.ticket], 1))
        elif batch := flow.batch():
            assert all(flow.version - oldest[ticket] <= staleness for ticket in batch)
            batches.append(train(flow))
        elif batch == []:
            break
    assert sorted([*flow.ledger.dropped, *(ticket for batch in batches for ticket in batch)]) == list(
        range(tickets)
    )
    assert all(len(batch) == size for batch in batches[:-1])


def test_each_epoch_holds_each_problem_once_in_a_new_order():
    order = Order(list("abcdefgh"), seed=0)
    drawn = [order[ticket] for ticket in range(32)]
    assert Counter(drawn) == Counter((problem, epoch) for problem in "abcdefgh" for epoch in range(4))
    assert [problem for problem, _ in drawn[:8]] != [problem for problem, _ in drawn[8:16]]
    assert order[3] == drawn[3]


@pytest.mark.parametrize("poison", [{5}, {0, 1, 9, 10}])
def test_only_the_problems_that_kill_their_generator_are_set_aside(poison):
    flow, deaths = admission(8, staleness=1, tickets=32), 0
    while flow.batch() != []:
        leases = list(iter(lambda: flow.lease(0, str(deaths)), None))  # noqa: B023
        if poison & {lease.ticket for lease in leases}:
            flow.release(str(deaths))
            deaths += 1
        else:
            finish(flow, leases)
        if flow.batch():
            flow.advance()
    assert flow.ledger.dropped == dict.fromkeys(poison, "it killed each generator that took it")
    assert deaths <= 8 * len(poison)


def test_problems_that_were_lost_twice_with_their_node_are_soon_back_at_full_speed():
    flow, rounds = admission(127, staleness=0), []
    for node in "ab":
        list(iter(lambda: flow.lease(0, node), None))  # noqa: B023
        flow.release(node)
    while leases := lease_all(flow):
        rounds.append(len(finish(flow, leases)))
    assert (rounds, flow.ledger.dropped) == ([1, 2, 8, 116], {})


def test_a_suspect_is_not_blamed_for_the_deaths_that_make_another_one():
    flow = admission(2, staleness=0)
    for node in "abcd":
        for _ in range(1 if node in "ab" else 2):
            flow.lease(0, node)
        flow.release(node)
    assert flow.ledger.dropped == {}


@pytest.mark.parametrize("size", [32, 512])
@pytest.mark.parametrize("when", ["sampled after", "ready before", "restored"])
def test_a_whole_barred_batch_does_not_end_the_run(size, when):
    flow = admission(size, staleness=0)
    if when != "sampled after":
        finish(flow, lease_all(flow))
    if when == "restored":
        snapshot, flow = flow.snapshot(), admission(size, staleness=0)
        flow.restore(snapshot)
    flow.bar(range(size), "poison")
    for _ in range(2):
        finish(flow, lease_all(flow))
        flow.batch()
    assert flow.batch() == list(range(size, 2 * size))
    assert flow.ledger.dropped == dict.fromkeys(range(size), "poison")


@pytest.mark.parametrize(("tickets", "trained"), [(None, 512), (512, 472)])
def test_problems_that_hang_until_after_the_rest_of_their_batch_do_not_end_the_run(tickets, trained):
    flow = admission(512, staleness=0, tickets=tickets, lease_s=10, attempts=2)
    finish(flow, lease_all(flow)[40:])
    flow.expire(10)
    lease_all(flow, now=10)
    flow.expire(20)
    for _ in range(2):
        flow.batch()
        finish(flow, lease_all(flow))
    assert (len(flow.batch()), list(flow.ledger.dropped)) == (trained, list(range(40)))


@pytest.mark.parametrize(("tickets", "dropped"), [(None, 511 + 32), (1024, 511)])
def test_an_outage_ends_a_run_with_its_own_reason_and_few_more_problems_are_tried(tickets, dropped):
    flow = admission(512, staleness=0, tickets=tickets)
    flow.bar(range(512), "poison")
    finish(flow, lease_all(flow))
    first, *leases = lease_all(flow)
    finish(flow, [first])
    for _ in range(3):
        for lease in leases:
            flow.fail(lease, "the search is down", retry=False)
        leases = lease_all(flow)
    with pytest.raises(RunError, match=rf"The last {dropped} problems were all dropped.*the search is down"):
        flow.batch()


def test_the_work_for_each_lease_after_a_resume_does_not_grow_with_the_batch():
    def lines_run(size):
        before, flow, count = admission(size, staleness=0), admission(size, staleness=0), itertools.count()
        lease_all(before)
        flow.restore(before.snapshot())

        def trace(*_):
            next(count)
            return trace

        earlier = sys.gettrace()
        sys.settrace(trace)
        try:
            while flow.batch() is None:
                assert flow.available()
                finish(flow, [flow.lease(0)])
        finally:
            sys.settrace(earlier)
        assert flow.batch() == list(range(size))
        return next(count)

    assert lines_run(400) < 4.1 * lines_run(100)


def test_barred_problems_are_dropped_and_others_take_their_place():
    flow = admission(2, staleness=0)
    flow.bar([1], "a reason")
    while not flow.batch():
        finish(flow, lease_all(flow))
    assert (flow.batch(), flow.ledger.dropped) == ([0, 2], {1: "a reason"})


def test_only_tickets_for_the_last_batch_in_flight_need_the_newest_weights():
    """Otherwise generators with a backlog would stand idle while new weights are on their way."""
    flow = admission(size=2, staleness=2)
    for _ in range(3):
        finish(flow, [flow.lease(0), flow.lease(0)])
        train(flow)
    leases = lease_all(flow)
    assert [lease.min_version for lease in leases] == [1, 1, 2, 2, 3, 3]
    finish(flow, leases)
    assert ([train(flow) for _ in range(3)], flow.counts["stale"]) == ([[6, 7], [8, 9], [10, 11]], 0)


def test_an_abandoned_group_is_paid_for_and_awaited_once_but_one_that_hangs_is_not_awaited_again():
    flow = admission(size=1, staleness=1, lease_s=10)
    slow = flow.lease(0)
    for _ in range(2):
        finish(flow, [flow.lease(0)])
        train(flow)
    flow.give_back(slow, {"generated_tokens": 7})
    again, other = lease_all(flow)
    finish(flow, [other])
    train(flow)
    finish(flow, lease_all(flow))
    assert (again.ticket, again.min_version, flow.counts["stale"], flow.batch()) == (0, 2, 1, None)
    flow.expire(10)
    (last,) = lease_all(flow, now=10)
    assert (again.may_abandon, last.may_abandon, train(flow), flow.ledger.oldest_resampling()) == (
        True,
        False,
        [4],
        None,
    )
    assert flow.ledger.open[0].cost == {"generated_tokens": 7}
