"""Lays paths out so that every token they share is computed once.

Paths sorted by their tokens are a depth-first walk of their trie. That merges all that can be merged:
branches of a tree, trees with one prompt, siblings that happened to agree, and the opening of every prompt.
"""

import bisect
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


WEIGHTLESS = Path([0, 0], [1], [], advantage=0.0)  # For a pass that must be made, and teach nothing.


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


_Walk = list[tuple[Path, int]]  # Paths in order, each with how many inputs it shares with the one before.


def pack_paths(
    paths: Iterable[Path], budget: int, longest_shared: float = float("inf"), rank: int = 0, ranks: int = 1
) -> list[Pack]:
    """This rank's packs, of at most `budget` tokens. Where a subtree is cut, its ancestors are repeated.

    A path is never cut, so one longer than the budget gets a pack of its own.
    So does one longer than `longest_shared`, for which the model must make its own mask.
    Every rank gets as many packs, weightless ones if need be, and about as many tokens.
    """
    walk = _walk(paths)
    passes = -(-len(_cut(walk, budget, longest_shared)) // ranks)
    if ranks > 1:  # The smallest budget that needs no further pass evens the packs out.
        budget = bisect.bisect_left(
            range(budget), True, key=lambda size: len(_cut(walk, size, longest_shared)) <= passes * ranks
        )
    mine = sorted(_cut(walk, budget, longest_shared), key=_size, reverse=True)[rank::ranks]
    filler = [(WEIGHTLESS, 0)]
    return [_lay_out(part) for part in mine + [filler] * (passes - len(mine))]


def _walk(paths: Iterable[Path]) -> _Walk:
    walk: _Walk = []
    before: list[int] = []
    for path in sorted(paths, key=lambda path: path.tokens[:-1]):
        inputs = path.tokens[:-1]  # The last token predicts nothing.
        parting = (place for place, (a, b) in enumerate(zip(before, inputs, strict=False)) if a != b)
        walk.append((path, next(parting, len(before))))
        before = inputs
    return walk


def _cut(walk: _Walk, budget: int, longest_shared: float) -> list[_Walk]:
    parts: list[_Walk] = []
    size, is_open = 0, False
    for path, shared in walk:
        length = len(path.tokens) - 1
        can_share = length <= longest_shared
        if is_open and can_share and (shared == length or size + length - shared <= budget):
            parts[-1].append((path, shared))
            size += length - shared
        else:
            parts.append([(path, 0)])
            size, is_open = length, can_share
    return parts


def _size(part: _Walk) -> int:
    return sum(len(path.tokens) - 1 - shared for path, shared in part)


def _lay_out(part: _Walk) -> Pack:
    pack = Pack()
    trail: list[int] = []  # the places of the last path's tokens
    for path, shared in part:
        new = path.tokens[shared:-1]
        trail[shared:] = range(len(pack.tokens), len(pack.tokens) + len(new))
        pack.tokens += new
        pack.positions += range(shared, shared + len(new))
        pack.paths.append(path)
        pack.sources += [trail[place - 1] for place in path.written]
    return pack
