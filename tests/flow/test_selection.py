"""Choosing problems, through the real admission and ledger."""

import json
import random
from collections import Counter

import pytest

from raypipe.config.loading import load_recipe
from raypipe.flow.admission import Admission, Result
from raypipe.flow.order import Order
from raypipe.flow.selection import FLAT, UNLIKELY, selection_of
from raypipe.problem import Problem
from raypipe.util.errors import InputError, RunError

RATES = {"solved": 1.0, "open": 0.25, "hopeless": 0.0}
ORDER = Order([Problem("d", f"{kind}-{n}", "?", ()) for kind in RATES for n in range(10)], seed=0)


def admission(*overrides, tickets=None):
    recipe = load_recipe("quickstart-grpo", ["flow={groups_per_step: 4, max_staleness: 0}", *overrides])
    return Admission(recipe.flow, 10_000, tickets, selection=selection_of(recipe, ORDER))


def kind_of(ticket):
    return ORDER[ticket][0].id.partition("-")[0]


def rewards_of(lease, low=0.0, high=1.0):
    rng = random.Random(f"{lease.ticket} {lease.redraws}")
    return [high if rng.random() < RATES[kind_of(lease.ticket)] else low for _ in range(lease.pilot or 8)]


def step(flow, rewards=rewards_of, arrange=list):
    """Train one step, and return its tickets and the leases that were sampled for it."""
    sampled = []
    while (batch := flow.batch()) is None:
        for lease in arrange(list(iter(lambda: flow.lease(0), None))):
            flow.complete(lease, Result(flow.version, 1, rewards=rewards(lease), budget={"groups": 1}))
            sampled.append(lease)
    flow.advance()
    return batch, sampled


@pytest.mark.parametrize(("low", "high"), [(0.0, 1.0), (-7.0, -2.0), (0.2, 100.0)])
def test_each_problem_is_sampled_as_often_as_its_belief_says_on_any_scale(low, high):
    flow = admission("selection={kind: beliefs, band: [0.1, 0.5], floor: 0.2, decay: 0, pilot: 0}")
    trained = [each for _ in range(600) for each in step(flow, lambda lease: rewards_of(lease, low, high))[0]]
    shares = {kind: 3 * count / flow.ledger.issued for kind, count in Counter(map(kind_of, trained)).items()}
    # After eight successes the belief is Beta(9, 1), whose distribution function is x**9.
    assert shares["solved"] == pytest.approx(0.2 + 0.8 * (0.5**9 - 0.1**9), abs=0.03)
    assert shares["hopeless"] == pytest.approx(0.2 + 0.8 * (0.9**9 - 0.5**9), abs=0.03)
    assert shares["open"] > 0.65
    assert len({ORDER[ticket][0].id for ticket in trained[-1000:]}) == 30  # None is lost for good.
    assert sorted([*trained, *flow.ledger.dropped]) == list(range(flow.ledger.issued))
    assert flow.ledger.drop_reasons() == {UNLIKELY: flow.counts["skipped"]} and not flow.counts["dropped"]


def test_a_problem_that_was_solved_comes_back_once_it_is_open_again():
    flow = admission("selection.kind=beliefs")
    for _ in range(40):
        step(flow)
    for _ in range(200):
        before = flow.counts["skipped"]
        step(flow, lambda _: [1, 0, 0, 0, 0, 0, 1, 0])
    assert flow.counts["skipped"] - before <= 1


def test_a_mixed_pilot_is_trained_and_a_flat_one_leads_to_a_whole_group_or_a_skip():
    flow = admission("selection={kind: beliefs, pilot: 3, band: [0, 0.2], floor: 0.01}", tickets=30)
    steps = list(iter(lambda: step(flow), ([], [])))
    leases = [lease for _, sampled in steps for lease in sampled]
    pilots = {lease.ticket: rewards_of(lease) for lease in leases if lease.pilot == 3}
    whole = {lease.ticket for lease in leases if (lease.pilot, lease.redraws) == (0, 1)}
    mixed = {ticket for ticket, rewards in pilots.items() if 0 < sum(rewards) < 3}
    assert (len(pilots), flow.ledger.cost["groups"]) == (30, 30 + len(whole))
    assert sorted(ticket for batch, _ in steps for ticket in batch) == sorted([*mixed, *whole])
    assert mixed and flow.ledger.dropped.keys() == pilots.keys() - mixed - whole
    # In the first step, no reward is yet known to be the best.
    assert {kind_of(ticket) for ticket in whole if ticket > max(steps[0][0])} == {"open", "hopeless"}


@pytest.mark.parametrize("kind", ["beliefs", "dynamic"])
def test_the_choices_depend_neither_on_the_order_of_results_nor_on_a_resume(kind):
    plain, other = admission(f"selection.kind={kind}"), admission(f"selection.kind={kind}")
    for _ in range(30):
        stored, other = json.dumps(other.snapshot()), admission(f"selection.kind={kind}")
        other.restore(json.loads(stored))
        assert step(plain)[0] == step(other, arrange=reversed)[0]
    assert plain.counts["skipped"] == other.counts["skipped"] > 30


def test_dynamic_sampling_trains_only_mixed_groups():
    flow = admission("selection={kind: dynamic, max_batches: 99}")
    for _ in range(20):
        batch, sampled = step(flow)
        assert batch == [lease.ticket for lease in sampled if 0 < sum(rewards_of(lease)) < 8]
    assert flow.ledger.drop_reasons() == {FLAT: flow.ledger.issued - 80}
    assert flow.ledger.cost["groups"] == flow.ledger.issued


def test_a_step_with_no_mixed_group_still_ends():
    flow = admission("selection={kind: dynamic, max_batches: 3}")
    assert step(flow, lambda _: [0, 0])[0] == [8, 9, 10, 11]
    flow.lease(0)  # The next step has begun when the checkpoint is taken.
    resumed = admission("selection={kind: dynamic, max_batches: 3}")
    resumed.restore(json.loads(json.dumps(flow.snapshot())))
    assert step(resumed, lambda _: [0, 0])[0] == [20, 21, 22, 23]


def test_a_run_that_skips_all_its_data_says_so():
    with pytest.raises(RunError, match="All 30 problems were skipped"):
        step(admission("selection.kind=dynamic", tickets=30), lambda _: [0, 0])


@pytest.mark.parametrize(
    ("recipe", "overrides", "message"),
    [
        ("bapo-world", "selection.kind=dynamic", "would skip the unsolved problems"),
        ("bapo-world", "expansion.kind=outcome", "stops a group early"),
        ("quickstart", "selection.kind=beliefs advantage=tree", "set selection.pilot=0"),
        ("quickstart", "selection.kind=beliefs selection.band=[0.5,0.5]", "low < high"),
        ("quickstart", "selection.kind=beliefs selection.floor=0", "selection.floor"),
        ("xquad-forks", "selection.kind=beliefs", "a pilot of its own"),
        ("quickstart", "expansion.kind=outcome advantage=tree", "set advantage=group"),
        ("quickstart", "expansion.kind=outcome flow.max_staleness=0 run.deterministic=true", "deterministic"),
    ],
)
def test_settings_that_would_teach_the_wrong_thing_are_refused(recipe, overrides, message):
    with pytest.raises(InputError, match=message):
        load_recipe(recipe, overrides.split())
