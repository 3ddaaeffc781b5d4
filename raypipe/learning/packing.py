"""Lays paths out so that every token they share is computed once.

Paths sorted by their tokens are a depth-first walk of their trie. That merges all that can be merged:
branches of a tree, trees with one prompt, siblings that happened to agree, and the opening of every prompt.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from raypipe.tree import Node, tokens_of


@dataclass(frozen=True)
class Path:
    """A path as the loss sees it."""

    tokens: list[int]  # up to the last that the model wrote
    written: list[int]  # the places of those that the model wrote
    sampler_logprobs: list[float]  # empty for a demonstration
    advantage: float
    weight: float = 0.0  # of each written token in the average

    @classmethod
    def of(cls, nodes: list[Node], advantage: float) -> "Path":
        written: list[int] = []
        start = 0
        for node in nodes:
            written += range(start, start + len(node.action_ids))
            start += len(node.action_ids) + len(node.observation_ids)
        logprobs = [logprob for node in nodes for logprob in node.logprobs]
        return cls(tokens_of(nodes)[: written[-1] + 1], written, logprobs, advantage)


def weigh(paths: Sequence[Path], average: Literal["token", "path"]) -> list[Path]:
    """Fix the average over one whole update, so that no later cut can change it."""
    total = sum(len(path.written) for path in paths)
    return [
        replace(path, weight=1 / (total if average == "token" else len(paths) * len(path.written)))
        for path in paths
    ]


@dataclass
class Pack:
    """One forward pass. Query q attends to key k exactly when k <= q < subtree_end[k]."""

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    # For each written token of each path, in order: the place whose output predicts it.
    sources: list[int] = field(default_factory=list)

    def labels(self) -> list[int]:
        return [path.tokens[place] for path in self.paths for place in path.written]

    def subtree_ends(self) -> list[int]:
        ends = [len(self.tokens)] * len(self.tokens)
        ancestors: list[int] = []
        for place, depth in enumerate(self.positions):
            while len(ancestors) > depth:
                ends[ancestors.pop()] = place
            ancestors.append(place)
        return ends

    def is_chain(self) -> bool:
        return self.positions[-1] == len(self.tokens) - 1


def pack_paths(paths: Iterable[Path], budget: int, longest_shared: float = float("inf")) -> list[Pack]:
    """Packs of at most `budget` tokens; where a subtree is cut, its ancestors are repeated.

    A path is never cut, so one longer than the budget gets a pack of its own.
    So does one longer than `longest_shared`, for which the model must make its own mask.
    """
    packs: list[Pack] = []
    alone: list[Pack] = []
    trail: list[int] = []  # the places of the last path's tokens in the last pack
    for path in sorted(paths, key=lambda path: path.tokens[:-1]):
        inputs = path.tokens[:-1]  # The last token predicts nothing.
        if len(inputs) > longest_shared:
            alone += pack_paths([path], budget)
            continue
        shared = 0
        while shared < min(len(trail), len(inputs)) and packs[-1].tokens[trail[shared]] == inputs[shared]:
            shared += 1
        if not packs or (shared < len(inputs) and len(packs[-1].tokens) + len(inputs) - shared > budget):
            packs.append(Pack())
            shared = 0
        pack = packs[-1]
        trail[shared:] = range(len(pack.tokens), len(pack.tokens) + len(inputs) - shared)
        pack.tokens += inputs[shared:]
        pack.positions += range(shared, len(inputs))
        pack.paths.append(path)
        pack.sources += [trail[place - 1] for place in path.written]
    return packs + alone


def share_of_rank(packs: list[Pack], rank: int, ranks: int) -> list[Pack]:
    """This rank's packs, padded with weightless ones so that every rank makes as many passes."""
    mine = sorted(packs, key=lambda pack: -len(pack.tokens))[rank::ranks]
    filler = pack_paths([Path([0, 0], [1], [], advantage=0.0)], budget=1)
    return mine + filler * (-(-len(packs) // ranks) - len(mine))
