"""The ledger and admission under any order of events, beside a model that is only lists."""

import json

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from raypipe.config.loading import load_recipe
from raypipe.config.roles import FlowConfig
from raypipe.flow.admission import Admission, Result
from raypipe.flow.ledger import State
from raypipe.flow.order import Order
from raypipe.flow.selection import selection_of
from raypipe.flow.stage import Stage
from raypipe.problem import Problem
from raypipe.util.errors import RunError

ORDER = Order([Problem("d", str(n), "?", ()) for n in range(3)], seed=0)
RECIPES = {
    kind: load_recipe("quickstart", [f"selection.kind={kind}"]) for kind in ("all", "beliefs", "dynamic")
}
any_one = st.integers(0, 99)
has_leases = precondition(lambda self: self.leases)


class Flow(RuleBasedStateMachine):
    @initialize(
        size=st.integers(1, 3),
        staleness=st.integers(0, 2),
        tickets=st.integers(1, 14),
        is_staged=st.booleans(),
        kind=st.sampled_from(["all", "all", "beliefs", "dynamic"]),
    )
    def start(self, size, staleness, tickets, is_staged, kind):
        config = FlowConfig(
            groups_per_step=size, max_staleness=staleness, attempts=2, lease_s=10, max_queue_bytes=5
        )
        recipe, is_staged = RECIPES[kind].model_copy(update={"flow": config}), is_staged and kind == "all"
        self.new = lambda: Admission(
            config, 99, tickets, Stage(1, 1, 1) if is_staged else None, selection_of(recipe, ORDER)
        )
        self.flow, self.config, self.tickets, self.now, self.holders = self.new(), config, tickets, 0, [0, 1]
        self.leases, self.oldest, self.batches = [], {}, []
        self.checkpoint()

    @rule(holder=st.integers(0, 1), count=st.integers(1, 4))
    def lease(self, holder, count):
        for _ in range(count):
            could = self.flow.available()
            lease = self.flow.lease(self.now, str(self.holders[holder]))
            skipped_the_rest = self.flow.counts["skipped"] and not lease and not self.flow.available()
            assert bool(lease) == bool(could) or skipped_the_rest
            self.leases += [lease] * bool(lease)  # And never forgotten, so that results come late and twice.

    @has_leases
    @rule(which=any_one, newer=st.integers(0, 3), is_barren=st.booleans(), reward=st.integers(0, 1))
    def complete(self, which, newer, is_barren, reward=0):
        lease = self.leases[-1 - which % len(self.leases)]
        version = min(lease.min_version + newer, self.flow.version)
        if self.flow.complete(lease, Result(version, 2, is_barren, rewards=[reward, 1])):
            self.oldest[lease.ticket] = version
            assert not self.flow.complete(lease, Result(0, 2))

    @has_leases
    @rule(which=any_one, how=st.sampled_from(["outage", "unfit", "crash"]))
    def fail(self, which, how):
        lease = self.leases[-1 - which % len(self.leases)]
        self.flow.crash(lease, "judge") if how == "crash" else self.flow.fail(lease, how, how == "outage")

    @has_leases
    @rule(which=any_one, cost=st.sampled_from([None, {"tokens": 1}]))
    def give_back(self, which, cost):
        self.flow.give_back(self.leases[-1 - which % len(self.leases)], cost)

    @rule(holder=st.integers(0, 1))
    def lose_a_generator(self, holder):
        self.flow.release(name := str(self.holders[holder]))
        assert self.flow.lease(self.now, name) is None
        self.holders[holder] += 2

    @rule(seconds=st.integers(1, 11))
    def wait(self, seconds):
        self.now += seconds
        self.flow.expire(self.now)

    @rule()
    def validate(self):
        if self.flow.stage and self.flow.stage.validated_step < self.flow.version:
            self.flow.validated(self.flow.stage.validated_step + 1, 0.5)

    @rule(advances=st.booleans())
    def train(self, advances):
        try:
            batch = self.flow.batch()
        except RunError:
            assert len(self.flow.ledger.dropped) == self.tickets
            return
        if batch and advances:
            assert all(self.flow.version - self.oldest[each] <= self.config.max_staleness for each in batch)
            self.batches.append(batch)
            self.flow.advance()

    @rule()
    def checkpoint(self):
        self.saved = json.dumps(self.flow.snapshot()), dict(self.oldest), list(self.batches)

    @rule()
    def restore(self):
        self.flow, self.leases = self.new(), []
        self.flow.restore(json.loads(self.saved[0]))
        self.oldest, self.batches = dict(self.saved[1]), list(self.saved[2])

    @invariant()
    def each_problem_is_in_one_place(self):
        ledger = self.flow.ledger
        held = [entry.ticket for state in State for entry in ledger.having(state)]
        trained = [ticket for batch in self.batches for ticket in batch]
        assert sorted([*trained, *held, *ledger.dropped]) == list(range(ledger.issued))
        assert len(held) <= (self.config.max_staleness + 1) * self.config.groups_per_step
        assert ledger.ready_bytes == 2 * len(ledger.having(State.READY))

    def teardown(self):
        """From wherever it has got to, healthy workers bring it to its end."""
        if not hasattr(self, "flow"):
            return
        self.wait(10)
        for _ in range(10 * self.tickets):
            known = len(self.leases)
            self.lease(0, 9)
            for which in range(len(self.leases) - known):
                self.complete(which, 0, is_barren=False)
            self.validate()
            self.train(advances=True)
        self.each_problem_is_in_one_place()
        assert (self.flow.ledger.issued, self.flow.ledger.open) == (self.tickets, {})


TestFlow = Flow.TestCase
TestFlow.settings = settings(max_examples=200, stateful_step_count=60)
