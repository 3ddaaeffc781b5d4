"""The reasons for forks, against the trees that the real expansions grow."""

import asyncio
import random
import re

from raypipe.config.method import OutcomeConfig, RandomExpansionConfig, ThompsonConfig
from raypipe.expansion.outcome_forks import OutcomeForks
from raypipe.expansion.random_branches import RandomBranches
from raypipe.reporting.viewing.forks import fork_reasons
from raypipe.tasks.code.thompson import Thompson
from raypipe.tree import Group
from raypipe.tree_arrow import from_table, to_table
from tests.expansion.test_outcome_forks import Corridor
from tests.scripted_code import HARD_CODED, RIGHT, ZERO, coder, doubling


def test_each_fork_by_outcome_names_the_path_that_it_left_with_its_outcome_and_the_depth():
    config = OutcomeConfig(refinements=3)
    expansion, seen = OutcomeForks(config), set()
    for seed in range(30):
        (group,) = from_table(to_table([Corridor([12], digits=4).grow(expansion, seed)]))
        reasons = [
            (tree, tree.nodes[start], reason)
            for tree in group.trees
            for start, reason in fork_reasons(group, tree, config).items()
        ]
        assert len(reasons) == len(group.kept_leaves()) - 1
        for tree, first, reason in reasons:
            tree_id, leaf, word, percent = re.match(r"Path 0\.(\d+)\.(\d+) (\w+).* (\d+)%", reason).groups()
            source, turns = group.trees[int(tree_id)].path(int(leaf)), round(16 * int(percent) / 100)
            assert source[-1].reward == (word != "failed")
            assert tree.nodes[first.parent] is (source[turns] if turns else tree.nodes[0])
            assert ("new chain" in reason) == (turns == 0)
            seen.add((word, turns > 0))
    assert seen >= {("failed", False), ("failed", True), ("succeeded", True), ("was", True)}


def test_a_fork_by_outcome_with_no_record_gets_no_made_up_reason():
    group = Corridor(None).grow(OutcomeForks(OutcomeConfig()), 0)
    for node in group.nodes():
        node.info = {}
    tree = max(group.trees, key=lambda tree: len(tree.nodes))
    reasons = fork_reasons(group, tree, OutcomeConfig()).values()
    assert ["did not record" in each for each in reasons] == [True] * (len(tree.kept_paths()) - 1) != []


def test_a_random_fork_names_its_round_and_how_many_nodes_that_round_drew_from(monkeypatch):
    sizes, choices = [], random.Random.choices
    monkeypatch.setattr(
        random.Random, "choices", lambda rng, nodes, k: sizes.append(len(nodes)) or choices(rng, nodes, k=k)
    )
    group = Corridor(None).grow(RandomBranches(trees=1, branches=2, rounds=3), 0)
    config, (tree,) = RandomExpansionConfig(branches=2, rounds=3), group.trees
    reasons = fork_reasons(group, tree, config)
    found = [tuple(map(int, re.findall(r"\d+", each))) for each in reasons.values()]
    assert found == [(number, 3, sizes[number]) for number in (1, 1, 2, 2, 3, 3)]

    tree.nodes[-1].info["forked_early"] = True  # Such a tree is not the one that the rounds drew from.
    reasons = fork_reasons(group, tree, config).values()
    assert [("Round" in each, "earlier" in each) for each in reasons] == [(False, False)] * 5 + [
        (False, True)
    ]


def test_a_refinement_names_the_program_and_the_rule_that_chose_it(tokenizer):
    config = ThompsonConfig(children=2, budget=2, selection="greedy")
    with coder(tokenizer, [HARD_CODED, "def f(x:", RIGHT, ZERO]) as agent:
        trees = asyncio.run(Thompson(config).grow(agent, doubling(buggy=ZERO), 0))
    assert [fork_reasons(Group(7, "d", "0", 0, trees), tree, config) for tree in trees] == [
        {},
        {0: "Of the candidates to refine, program 7.0.1 had the highest expected quality."},
    ]
