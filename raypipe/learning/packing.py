"""Packs paths into flat sequences, so that every token that they share is computed once.

Sorting paths by their tokens gives a depth-first walk of their trie. That merges every common prefix:
branches of a tree, trees with one prompt, siblings that happened to agree, and the start of every prompt.
"""

import bisect
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial
from typing import Literal

from raypipe.tree import Node, extend_context, shared_length

# How a pack is computed: as a trie, as a padded batch with a row for each path, or as a single path.
Batching = Literal["trees", "rows", "single"]


@dataclass(frozen=True)
class Path:
    """The tokens of an episode, or of a stretch of it between two rewrites, with what the loss needs."""

    tokens: list[int]  # up to the last token that the model wrote
    written: list[int]  # indices into `tokens` of those that the model wrote
    sampler_logprobs: list[float]  # empty for a demonstration
    advantage: float
    weight: float = 0.0  # each written token's weight in the loss's average
    written_elsewhere: int = 0  # the tokens written in the episode's other stretches
    episode: int = -1  # the episode's number in its update, which all of its stretches share

    @classmethod
    def of(cls, nodes: list[Node], advantage: float) -> "Path":
        """Return the path of an episode that never rewrites its context."""
        (path,) = paths_of(nodes, advantage)
        return path


def paths_of(nodes: list[Node], advantage: float) -> list[Path]:
    """Return a path for each stretch of an episode. An action follows the context that it was sampled in."""
    total = sum(len(node.action_ids) for node in nodes)
    paths: list[Path] = []
    context: list[int] = []
    written: list[int] = []
    logprobs: list[float] = []
    for node in nodes:
        written += range(len(context), len(context) + len(node.action_ids))
        logprobs += node.logprobs
        if written and (node.context_kept is not None or node is nodes[-1]):
            tokens = (context + node.action_ids)[: written[-1] + 1]
            paths.append(Path(tokens, written, logprobs, advantage, written_elsewhere=total - len(written)))
            written, logprobs = [], []
        extend_context(context, node)
    return paths


WEIGHTLESS = Path([0, 0], [1], [], advantage=0.0)  # Fills a pass that must run but add no gradient.


@dataclass
class Pack:
    """The input of one forward pass: a trie of paths, flattened depth first.

    Query q attends to key k exactly when k <= q < subtree_ends()[k].
    """

    tokens: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    # For each written token of each path, in order: the index of the token whose output predicts it.
    sources: list[int] = field(default_factory=list)

    def labels(self) -> list[int]:
        """Return the written tokens of all paths, in the order of `sources`."""
        return [path.tokens[index] for path in self.paths for index in path.written]

    def subtree_ends(self) -> list[int]:
        """Return, for each token, the index just past its last descendant."""
        ends = [len(self.tokens)] * len(self.tokens)
        ancestors: list[int] = []
        for index, depth in enumerate(self.positions):
            while len(ancestors) > depth:
                ends[ancestors.pop()] = index
            ancestors.append(index)
        return ends

    def is_chain(self) -> bool:
        """Return whether the pack has no branches, so that a causal mask is enough."""
        return self.positions[-1] == len(self.tokens) - 1


_Walk = list[tuple[Path, int]]  # Sorted paths, each with how many tokens it shares with the previous one.


def pack_paths(
    paths: Iterable[Path], budget: int, batching: Batching = "trees", rank: int = 0, ranks: int = 1
) -> list[Pack]:
    """Return this rank's packs, of at most `budget` tokens each, padding included.

    Where a subtree is split between packs, its ancestors are repeated. A path is never split, so one longer
    than the budget gets its own pack. Every rank gets the same number of packs, padded with weightless ones
    if needed, and about the same number of tokens.
    """
    cut = partial(_cut_trees, _walk(paths)) if batching == "trees" else partial(_cut_rows, list(paths))
    budget = 0 if batching == "single" else budget
    passes = -(-len(cut(budget)) // ranks)
    if ranks > 1:  # Balance the packs, by using the smallest budget that needs no extra pass.
        budget = bisect.bisect_left(range(budget), True, key=lambda size: len(cut(size)) <= passes * ranks)
    rank_parts = sorted(cut(budget), key=_size, reverse=True)[rank::ranks]
    filler = [(WEIGHTLESS, 0)]
    return [_lay_out(part) for part in rank_parts + [filler] * (passes - len(rank_parts))]


def _walk(paths: Iterable[Path]) -> _Walk:
    walk: _Walk = []
    previous: list[int] = []
    for path in sorted(paths, key=lambda path: path.tokens[:-1]):
        inputs = path.tokens[:-1]  # The last token predicts nothing.
        walk.append((path, shared_length(previous, inputs)))
        previous = inputs
    return walk


def _cut_trees(walk: _Walk, budget: int) -> list[_Walk]:
    """Split the walk greedily into parts that each fit in one pack."""
    parts: list[_Walk] = []
    size = 0
    for path, shared in walk:
        length = len(path.tokens) - 1
        if parts and (shared == length or size + length - shared <= budget):
            parts[-1].append((path, shared))
            size += length - shared
        else:
            parts.append([(path, 0)])
            size = length
    return parts


def _cut_rows(paths: list[Path], budget: int) -> list[_Walk]:
    """Split paths, which share nothing, into parts of similar lengths that each fit in one padded batch."""
    parts: list[_Walk] = []
    for path in sorted(paths, key=lambda path: len(path.tokens)):
        if not parts or (len(parts[-1]) + 1) * (len(path.tokens) - 1) > budget:
            parts.append([])
        parts[-1].append((path, 0))
    return parts


def _size(part: _Walk) -> int:
    return sum(len(path.tokens) - 1 - shared for path, shared in part)


def _lay_out(part: _Walk) -> Pack:
    pack = Pack()
    path_indices: list[int] = []  # where the current path's tokens are in the pack
    for path, shared in part:
        new = path.tokens[shared:-1]
        path_indices[shared:] = range(len(pack.tokens), len(pack.tokens) + len(new))
        pack.tokens += new
        pack.positions += range(shared, shared + len(new))
        pack.paths.append(path)
        pack.sources += [path_indices[index - 1] for index in path.written]
    return pack
