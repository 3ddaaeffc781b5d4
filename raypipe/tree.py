"""The data structures of rollouts, which the whole project shares: Node, Tree and Group."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

T = TypeVar("T")


@dataclass
class Node:
    """One action of the model and the observation that followed. A root holds only the prompt."""

    parent: int | None = None
    action_ids: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    observation_ids: list[int] = field(default_factory=list)
    finish_reason: str | None = None
    info: dict[str, Any] = field(default_factory=dict)
    # The next four are set only on the last node of a trained path: `kept` by the expansion, the rewards by
    # the judge, and `advantage` by the learner.
    kept: bool = False
    reward: float | None = None
    reward_parts: dict[str, float] | None = None
    advantage: float | None = None
    # When the action began, when it ended, and when its tool call ended, by the sampler's clock. Not stored.
    times: tuple[float, ...] = field(default=(), compare=False)
    # If the context is rewritten after this action: how many of its tokens, the action's included, stay in
    # front of the observation. If None, they all do.
    context_kept: int | None = None


@dataclass
class Tree:
    """The nodes grown from one prompt. A node's id is its index in the list, and parents come first."""

    nodes: list[Node]
    origin: str | None = None

    def attach(self, parent: int, chain: list[Node]) -> int:
        """Add a chain of nodes under `parent`, and return the id of the chain's last node."""
        for node in chain:
            node.parent = parent
            self.nodes.append(node)
            parent = len(self.nodes) - 1
        return parent

    def path(self, node: int) -> list[Node]:
        """Return the nodes from the root down to `node`."""
        path = [self.nodes[node]]
        while (parent := path[-1].parent) is not None:
            path.append(self.nodes[parent])
        return path[::-1]

    def inner_nodes(self) -> list[int]:
        """Return the ids of the root and of every node that has a child."""
        return sorted({0} | {node.parent for node in self.nodes if node.parent is not None})

    def kept_paths(self) -> list[list[Node]]:
        """Return the paths that are scored and trained on."""
        return [self.path(index) for index, node in enumerate(self.nodes) if node.kept]


@dataclass
class Group:
    """All the trees of one problem: the unit that moves through the pipeline."""

    id: int
    dataset: str
    problem_id: str
    epoch: int
    trees: list[Tree]
    step: int | None = None

    def nodes(self) -> Iterator[Node]:
        return (node for tree in self.trees for node in tree.nodes)

    def kept_paths(self) -> list[list[Node]]:
        return [path for tree in self.trees for path in tree.kept_paths()]

    def unscored_paths(self) -> list[list[Node]]:
        return [path for path in self.kept_paths() if path[-1].reward is None]

    def kept_leaves(self) -> list[Node]:
        return [node for node in self.nodes() if node.kept]

    def oldest_version(self) -> int:
        """Return the version of the oldest weights that sampled any of the group's tokens."""
        return min(version for node in self.nodes() for version in node.versions)


def tokens_of(path: list[Node]) -> list[int]:
    """Return the context at the end of a path: what the model would read before its next action."""
    context: list[int] = []
    for node in path:
        extend_context(context, node)
    return context


def extend_context(context: list[int], node: Node) -> None:
    """Add a node's action, its rewrite if it has one, and its observation to a context, in place."""
    context += node.action_ids
    if node.context_kept is not None:
        del context[node.context_kept :]
    context += node.observation_ids


def shared_length(first: list[T], second: list[T]) -> int:
    """Return how many items two sequences share at their start."""
    differences = (index for index, (a, b) in enumerate(zip(first, second, strict=False)) if a != b)
    return next(differences, min(len(first), len(second)))
