"""How much better a path did than the others of its tree and of its group."""

from collections.abc import Sequence

import numpy as np

from raypipe.config.method import Advantage
from raypipe.tree import Group


def standardize(rewards: Sequence[float | None]) -> list[float]:
    if None in rewards:
        raise ValueError("An unscored path cannot be compared with others.")
    if len(set(rewards)) < 2:
        return [0.0] * len(rewards)  # Exactly: rounding residue over a tiny deviation is not a signal.
    values = np.array(rewards, dtype=np.float64)
    return ((values - values.mean()) / (values.std(ddof=1) + 1e-6)).tolist()


def assign_advantages(group: Group, kind: Advantage) -> None:
    by_tree = [[node for node in tree.nodes if node.kept] for tree in group.trees]
    leaves = [leaf for tree in by_tree for leaf in tree]
    terms = {
        "tree": [z for tree in by_tree for z in standardize([leaf.reward for leaf in tree])],
        "group": standardize([leaf.reward for leaf in leaves]),
    }
    for place, leaf in enumerate(leaves):
        leaf.advantage = sum(terms[term][place] for term in kind.split("+"))
