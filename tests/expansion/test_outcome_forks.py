"""Forks by outcome, in a corridor where each turn is one digit and some turns decide the reward."""

import asyncio
import operator
import random
from statistics import fmean

import pytest

from raypipe.agent import Agent, AgentLog
from raypipe.config.method import OutcomeConfig
from raypipe.expansion.outcome_forks import OutcomeForks
from raypipe.protocols.engine import Completion
from raypipe.protocols.environment import Outcome
from raypipe.protocols.reward import EarlyScores, Score
from raypipe.tree import Group, Node, tokens_of
from raypipe.util.errors import InputError
from tests.scripted import PROBLEM


class Corridor:
    """The engine, the environment and the reward. It pays if every decisive turn's digit is 0."""

    stop, max_action_tokens = (), 1

    def __init__(self, decisive, digits=8, turns=16, first_tokens=1):
        self.decisive, self.digits, self.turns, self.first_tokens = decisive, digits, turns, first_tokens
        self.scored = []

    async def generate(self, request):
        count = self.first_tokens if len(request.prompt_ids) == 1 else 1
        ids = [random.Random(request.seed).randrange(self.digits)] * count
        return Completion(ids, [0.0] * count, [0] * count, "length")

    async def root(self, problem):
        return Node(observation_ids=[99])

    async def step(self, problem, path, action_ids):
        return Outcome({}, done=len(path) == self.turns)

    def reward(self, path):
        return float(self.decisive is not None and all(path[1 + n].action_ids[0] == 0 for n in self.decisive))

    async def score(self, path):
        self.scored.append(path)
        return Score(self.reward(path), {})

    def grow(self, expansion, seed):
        early, self.log = EarlyScores(self.score), AgentLog()
        trees = asyncio.run(expansion.grow(Agent(self, self, 1.0, self.log, early.reward_of), PROBLEM, seed))
        early.store(group := Group(0, "d", "0", 0, trees))
        return group


def forks(**settings):
    return OutcomeForks(OutcomeConfig(**settings))


def tokens(group):
    return sum(len(node.action_ids) for node in group.nodes())


def test_every_path_is_whole_and_scored_once_and_the_search_stops_at_the_first_success():
    expansion = forks(paths=3)
    for seed in range(30):
        corridor = Corridor([9])
        paths = corridor.grow(expansion, seed).kept_paths()
        assert {len(path) for path in paths} == {17}
        assert sorted(id(path[-1]) for path in corridor.scored) == sorted(id(path[-1]) for path in paths)
        assert [path[-1].reward for path in paths] == [corridor.reward(path) for path in paths]
        assert not any(map(corridor.reward, corridor.scored[1:-3]))


def test_a_solved_problem_gets_two_paths_and_a_hopeless_one_the_whole_budget():
    expansion = forks(budget=5)
    assert 5 * 16 <= tokens(Corridor(None).grow(expansion, 0)) < 7 * 16
    assert len(Corridor([]).grow(expansion, 1).kept_leaves()) == 2
    assert 5 * 16 <= tokens(Corridor(None).grow(expansion, 2)) < 7 * 16


def test_points_for_form_do_not_end_the_search():
    """Otherwise the groups of a weak model would teach only the form, and never hold a right answer."""
    corridor = Corridor(None)
    corridor.reward = lambda path: 0.2 * (path[-1].action_ids[0] % 2)
    for seed in range(5):
        assert tokens(corridor.grow(forks(budget=5), seed)) >= 5 * 16
        assert tokens(corridor.grow(forks(budget=5, success=0), seed)) <= 2 * 16


def test_forks_that_cost_almost_nothing_are_still_limited():
    expansion = forks(budget=4)
    sizes = [len(Corridor([15], 40, first_tokens=999).grow(expansion, n).kept_leaves()) for n in range(30)]
    assert 3 * 8 <= max(sizes) <= 1 + 3 * 8 + 1


@pytest.mark.parametrize(("decisive", "turns_per_fork"), [(1, 16), (9, 8), (13, 4)])
def test_it_learns_the_deepest_fork_that_comes_before_the_decisive_turn(decisive, turns_per_fork):
    expansion = forks(budget=12)
    groups = [Corridor([decisive]).grow(expansion, seed) for seed in range(120)][60:]
    spent = sum(tokens(group) - 16 for group in groups) / sum(len(each.kept_leaves()) - 1 for each in groups)
    assert spent == pytest.approx(turns_per_fork, rel=0.2)


def test_an_episode_of_one_turn_gets_only_chains():
    expansion = forks(refinements=3)
    groups = [Corridor([0], turns=1).grow(expansion, seed) for seed in range(20)]
    assert {len(tree.nodes) for group in groups for tree in group.trees} == {2}
    assert fmean(len(group.trees) for group in groups) > 4


def test_a_rare_success_is_forked_until_its_continuations_are_mixed():
    """Turns 5 and 6 decide. A fork after 8 turns always succeeds, and one after 4 seldom does."""
    seen = 0
    for seed in range(30):
        before = Corridor([5, 6], digits=3).grow(forks(paths=8), seed).kept_paths()
        (corridor := Corridor([5, 6], digits=3)).grow(forks(paths=8, refinements=3), seed)
        found, extra = corridor.scored[: len(before)], corridor.scored[len(before) :]
        rounds = [extra[start : start + 8] for start in range(0, len(extra), 8)]
        if len(found) < 4 or sum(map(corridor.reward, found)) != 1:
            assert rounds == []
            continue
        rare, seen = max(found, key=corridor.reward), seen + 1
        kept = [{sum(map(operator.is_, rare[1:], path[1:])) for path in each} for each in rounds]
        assert kept == [{8}, {4}, {6}][: len(rounds)]
        is_mixed = [len(set(map(corridor.reward, each))) == 2 for each in rounds]
        assert is_mixed in ([False, True], [False, False, True], [False] * 3)
    assert seen >= 5


def test_distinct_tokens_are_the_distinct_prefixes_that_end_in_a_sampled_token():
    for seed in range(5):
        corridor = Corridor(None, digits=2, turns=5, first_tokens=3)
        group = corridor.grow(forks(), seed)
        contexts = [tokens_of(path) for path in group.kept_paths()]
        prefixes = {tuple(each[:end]) for each in contexts for end in range(2, len(each) + 1)}
        assert corridor.log.distinct_tokens() == len(prefixes) < tokens(group)


def test_only_a_reward_that_was_asked_for_the_trained_path_is_kept():
    """A rule's own guess, or the reward of a part of the path, must not reach the learner."""
    corridor = Corridor([], turns=2)
    group, early = corridor.grow(forks(budget=4), 0), EarlyScores(corridor.score)
    whole, cut, *others = group.kept_paths()

    async def ask():
        await asyncio.gather(early.reward_of(whole), early.reward_of(whole), early.reward_of(cut[::2]))
        return await early.reward_of(whole)

    corridor.scored.clear()
    assert (asyncio.run(ask()), len(corridor.scored)) == (1, 2)
    with pytest.raises(InputError, match="starts at its root"):
        asyncio.run(early.reward_of(whole[1:]))
    early.store(group)
    assert [leaf.reward for leaf in group.kept_leaves()] == [1, None, *[None] * len(others)]
