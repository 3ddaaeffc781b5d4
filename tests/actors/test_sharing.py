"""How a generator shares its engine between training and evaluation, with the real queue and store.

The engine is scripted, and answers with the version of its weights. Each search waits until a test ends it.
"""

import asyncio
from collections import defaultdict

import pytest
import torch

from actors.runtime.local_actor import LocalActor
from actors.workers.events import GeneratorLinks
from actors.workers.generator import Generator
from actors.workers.judge import Judge
from actors.workers.queue import Queue
from actors.workers.weights import WeightStore
from raypipe.config.loading import load_recipe
from raypipe.flow.ledger import State
from raypipe.launch.layout import lay_out
from raypipe.problem import Problem
from raypipe.protocols.engine import NO_WEIGHTS, Completion
from raypipe.tasks.families import make_task
from raypipe.tree_arrow import from_streams
from tests.tiny_run import tiny_overrides


class Engine:
    version, paused_s = NO_WEIGHTS, 0.0

    def __init__(self, tokenizer):
        self.tokenizer, self.loaded, self.twice = (
            tokenizer,
            [],
            set(),
        )  # `twice` holds those that search twice.

    async def update_weights(self, version, buckets, probe):
        assert [bucket["w"].item() async for bucket in buckets] == [version]
        self.version = version
        self.loaded.append(version)

    async def generate(self, request):
        text = self.tokenizer.decode(request.prompt_ids)
        name = text.rpartition("#")[2].split()[0]
        searches = text.count(f"<search>{name}")
        has_searched, name = searches > (name in self.twice), name + "-again" * searches
        ids = self.tokenizer.encode(
            f"<answer>{self.version}</answer>" if has_searched else f"<search>{name}</search>"
        )
        return Completion(ids, [-1.0] * len(ids), [self.version] * len(ids), "stop")


class Job:
    """One group a step, with staleness 1. The test plays the learner and the driver."""

    def __init__(self, model_folder, tokenizer):
        settings = [
            "flow={groups_per_step: 1, max_staleness: 1}",
            "run.steps=9",
            "env.max_turns=3",
            "eval.reward=false",
        ]
        self.recipe = load_recipe("quickstart-grpo", tiny_overrides(model_folder, "unused", *settings))
        self.queue = Queue("test", [Problem("d", str(n), f"#p{n} ?", ("a",)) for n in range(9)], self.recipe)
        self.store, self.tokenizer, self.ledger = WeightStore(), tokenizer, self.queue._admission.ledger
        queue = LocalActor(self.queue)
        judges = [LocalActor(Judge(self.recipe, {}, queue))]
        self.links = GeneratorLinks("test", {}, LocalActor(self.store), queue, judges)
        self.searching, self.ended, self.running = set(), defaultdict(asyncio.Event), []

    def generator(self, name):
        async def search(query):
            self.searching.add(query)
            await self.ended[query].wait()
            return []

        generator = Generator(name, lay_out(self.recipe, {"CPU": 2}, can_grow=False), self.links)
        env = make_task(self.recipe).make_env(self.tokenizer, {"retriever": search})
        vars(generator).update(_engine=Engine(self.tokenizer), _env=env, _reward=None)
        self.running.append(asyncio.create_task(generator.run()))
        return generator

    async def publish(self, version, is_pinned=False):
        await self.store.add_bucket(version, 0, {"w": torch.tensor(version).numpy()})
        if is_pinned:
            await self.store.pin(version)
        await self.store.commit(version, None)

    async def train(self, ticket):
        """End the search of a ticket, train on its group, and return the versions that sampled it."""
        self.ended[self.name(ticket)].set()
        (key,) = (await self.queue.batch(30)).groups
        (group,) = from_streams([(await self.queue.unread(()))[1][key].stream])
        assert group.id == ticket
        await self.queue.advance()
        return {version for node in group.nodes() for version in node.versions}

    def name(self, ticket):
        return f"p{self.queue._order[ticket][0].id}"

    def ask(self, generator, version, is_alone=False):
        return asyncio.create_task(generator.evaluate(version, [Problem("d", "q", "#q ?", ("a",))], is_alone))

    async def until(self, is_true):
        async with asyncio.timeout(30):
            while not is_true():
                assert not any(task.done() and task.result() for task in self.running)
                await asyncio.sleep(0.001)


@pytest.fixture
def play(model_folder, tokenizer):
    async def start(script):
        job = Job(model_folder, tokenizer)
        await script(job, job.generator("first"))

    return lambda script: asyncio.run(start(script))


def test_training_goes_on_beside_an_evaluation_which_keeps_its_weights_to_its_end(play):
    async def script(job, generator):
        await job.publish(0, is_pinned=True)
        answers = job.ask(generator, 0)
        await job.until(lambda: "q" in job.searching)
        await job.store.reserve(0, [])
        assert await job.train(0) == {0}
        await job.publish(1)
        assert await job.train(1) == {0}
        await job.publish(2)
        job.ended["q"].set()
        assert (await answers)[0].prediction == "0"
        assert (await job.train(2), generator._engine.loaded) == ({2}, [0, 2])

    play(script)


def test_work_that_an_evaluating_generator_cannot_start_goes_to_another(play):
    """Otherwise the learner would wait for it through the whole evaluation."""

    async def script(job, first):
        await job.publish(0, is_pinned=True)
        answers = job.ask(first, 0)
        await job.until(lambda: len(job.searching) == 3)
        await job.store.reserve(0, ["first"])
        await job.train(0)
        await job.publish(1)
        await job.until(lambda: 2 in job.ledger.open and job.ledger.state(2) is State.PENDING)
        job.generator("second")
        await job.until(lambda: job.name(2) in job.searching)
        await job.train(1)
        assert (await job.train(2), answers.done(), first._engine.loaded) == ({1}, False, [0])

    play(script)


def test_a_generator_stops_at_a_pinned_version_until_it_is_released(play):
    async def script(job, generator):
        await job.publish(0, is_pinned=True)
        await job.publish(1, is_pinned=True)
        await job.publish(2)
        for version in (0, 1):
            job.ended["q"].set()
            assert (await job.ask(generator, version))[0].prediction == str(version)
            await job.store.unpin(version)
        await job.until(lambda: generator._engine.version == 2)
        assert generator._engine.loaded == [0, 1, 2]

    play(script)


def test_going_back_to_older_weights_waits_for_the_running_groups(play):
    async def script(job, generator):
        await job.publish(0, is_pinned=True)
        await job.store.reserve(0, [])
        await job.train(0)
        await job.publish(1)
        await job.until(lambda: job.name(2) in job.searching)
        job.ended["q"].set()
        answers = job.ask(generator, 0)
        await job.until(lambda: generator._weights.is_held)
        assert (await job.train(1), await job.train(2)) == ({0, 1}, {1})
        assert (await answers)[0].prediction == "0"
        await job.until(lambda: generator._engine.loaded == [0, 1, 0, 1])

    play(script)


def test_a_group_that_can_no_longer_be_trained_is_given_up_and_sampled_again(play):
    async def script(job, generator):
        slow = job.name(0)
        generator._engine.twice.add(slow)
        await job.publish(0)
        await job.train(1)
        await job.publish(1)
        await job.until(lambda: generator._engine.version == 1)
        job.ended[slow].set()
        await job.until(lambda: f"{slow}-again" in job.searching)
        await job.train(2)
        await job.publish(2)
        await job.until(lambda: job.ledger.open[0].attempt == 2)  # Its second search has not ended.
        tokens = sum(
            len(job.tokenizer.encode(f"<search>{each}</search>")) for each in (slow, f"{slow}-again")
        )
        assert job.ledger.open[0].cost == {"generated_tokens": 6 * tokens, "tool_calls": 6}
        job.ended[f"{slow}-again"].set()
        assert await job.train(0) == {2}

    play(script)


def test_a_group_that_hangs_does_not_hold_up_the_learner(play):
    async def script(job, generator):
        for version in range(5):
            await job.publish(version)
            await job.train(version + 1)
        assert job.ledger.open[0].attempt == 1

    play(script)


def test_a_suspect_question_runs_with_no_lease_beside_it(play):
    """Otherwise a crash would be blamed on the training problems too, and theirs on the question."""

    async def script(job, generator):
        await job.publish(0, is_pinned=True)
        await job.until(lambda: len(job.searching) == 2)
        answers = job.ask(generator, 0, is_alone=True)
        await job.until(lambda: "q" in job.searching and not job.ledger.having(State.LEASED))
        job.ended["q"].set()
        assert ((await answers)[0].prediction, await job.train(0)) == ("0", {0})

    play(script)


def test_a_generator_that_retires_finishes_its_groups_and_no_problem_is_blamed(play):
    async def script(job, generator):
        generator._engine.close = lambda: None
        await job.publish(0)
        await job.train(0)
        await job.until(lambda: job.ledger.state(2) is State.LEASED)  # It waits for weights 1.
        job.ended[job.name(1)].set()
        await generator.retire()
        assert [(each.state, each.crashes) for each in job.ledger.open.values()] == [
            ("ready", 0),
            ("pending", 0),
        ]

    play(script)
