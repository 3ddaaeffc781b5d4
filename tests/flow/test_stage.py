import json
import random
from dataclasses import asdict

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raypipe.config.roles import FlowConfig
from raypipe.flow.admission import Admission, Result
from raypipe.flow.stage import Stage
from tests.flow.test_admission import lease_all, train


def first_plateau_step(scores, period=1):
    stage = Stage(patience=5, redraws=2, period=period)
    for number, score in enumerate(scores, 1):
        stage.observe(number * period, score, number * period + 1)
        stage = Stage(**json.loads(json.dumps(asdict(stage))))  # As a checkpoint holds it.
    return stage.first_plateau_step


def staged(staleness=0, size=1, **stage):
    config = FlowConfig(groups_per_step=size, max_staleness=staleness)
    return Admission(config, 30, stage=Stage(**{"patience": 1, "redraws": 2, "period": 1} | stage))


def test_the_published_plateaus_hold(bapo_vectors):
    for case in bapo_vectors["plateau"]:
        assert first_plateau_step(case["validation_scores"]) == case["first_plateau_step"], case["name"]


@pytest.mark.parametrize(
    ("scores", "period", "expected"),
    [
        ([n // 2 - n % 2 / 4 for n in range(40)], 1, None),
        ([0.5] * 9, 1, 7),
        ([n / 20 - 1 for n in range(15)], 1, None),
        ([0.5] * 9, 3, 19),
        ([0.5] * 6 + [0.9], 1, 7),
    ],
    ids=["noisy but rising", "flat", "negative but rising", "not every step", "for good"],
)
def test_curves_that_the_authors_code_misreads(scores, period, expected):
    assert first_plateau_step(scores, period) == expected


def test_the_model_before_any_step_sets_no_best():
    stage = Stage(patience=1, redraws=0, period=1)
    stage.observe(0, 1.0, 1)
    stage.observe(1, 0.0, 2)
    assert (stage.best, stage.first_plateau_step) == (0, None)


@pytest.mark.parametrize(("first", "redraws", "draws"), [(None, 2, 1), (1, 2, 3), (1, 0, 1)])
def test_on_the_plateau_a_barren_group_is_drawn_again_in_its_slot_and_the_last_is_kept(first, redraws, draws):
    flow, seen = staged(first_plateau_step=first, redraws=redraws), []
    while leases := lease_all(flow):
        seen += [(lease.ticket, lease.redraws) for lease in leases]
        flow.complete(*leases, Result(0, 1, is_barren=True, cost={"tool_calls": 5}))
    assert (seen, train(flow)) == ([(0, n) for n in range(draws)], [0])
    assert flow.ledger.cost == {"tool_calls": 5 * draws}


@given(st.integers(0, 10**6), st.integers(0, 3), st.integers(1, 3))
def test_however_late_validation_is_the_stage_is_no_staler_than_the_tokens(seed, staleness, period):
    rng, flow = random.Random(seed), staged(staleness, size=2, period=period, patience=2)
    flying, due, stages, draws = [], [], [], {}
    for _ in range(20_000):
        event = rng.random()
        if event < 0.3 and (lease := flow.lease(0)):
            flying.append(lease)
        elif event < 0.6 and flying:
            lease = flying.pop(rng.randrange(len(flying)))
            draws[lease.ticket] = lease.redraws
            flow.complete(lease, Result(lease.min_version, 1, is_barren=True))
        elif event < 0.63 and due:
            flow.validated(due.pop(0), 0.5)
        elif (batch := flow.batch()) and len(stages) == flow.version:
            stages.append(flow.is_plateau())
            assert not flow.is_plateau() or [draws[ticket] for ticket in batch] == [2, 2]
        elif batch:
            assert flow.is_plateau() == stages[-1]  # Every rank is told the same.
            flow.advance()
            due += [flow.version] * (flow.version % period == 0)
        elif batch == []:
            break
    assert (len(stages), stages) == (30, sorted(stages))
    assert 3 * period <= stages.index(True) <= 3 * period + staleness
