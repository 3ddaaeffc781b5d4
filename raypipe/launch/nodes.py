"""Whether a layout can be placed on a cluster's nodes."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from raypipe.config.recipe import Recipe
from raypipe.launch.layout import Layout, Role, lay_out, sizing_keys
from raypipe.launch.spreading import tool_role
from raypipe.services.base import tools_of
from raypipe.tasks.families import make_task
from raypipe.util.errors import InputError

Node = Mapping[str, float]  # a node's resources, by Ray's names

_ROUNDING = 1e-6  # Shares of a CPU or a GPU do not add up exactly.


@dataclass(frozen=True)
class Cluster:
    """The nodes that a job can use now."""

    nodes: Sequence[Node]  # The driver's node comes first.
    can_grow: bool = False  # whether an autoscaler may add more
    is_local: bool = False  # whether this is the private Ray of one machine

    @property
    def resources(self) -> dict[str, float]:
        names = {name for node in self.nodes for name in node}
        return {name: sum(node.get(name, 0) for node in self.nodes) for name in names}


def lay_out_on(recipe: Recipe, cluster: Cluster, trains: bool = True) -> Layout:
    """Divide a cluster among the roles. Raise InputError if it cannot grow, and could never hold them."""
    layout = replace(lay_out(recipe, cluster.resources, cluster.can_grow, trains), is_local=cluster.is_local)
    if cluster.is_local:
        return layout
    if not cluster.can_grow and (shortage := _shortage(_all_roles(layout), cluster.nodes)):
        keys = sizing_keys(layout.recipe, trains)
        keys += f", tools.workers = {recipe.tools.workers} under tools.spread" if recipe.tools.spread else ""
        raise InputError(
            f"The roles can never be placed on this cluster, which has no autoscaler: {shortage}. "
            f"They have {keys}. Lower those, or start more nodes first."
        )
    # Nodes that an autoscaler starts for one role cannot be taken by another, and may boot side by side.
    has_own_nodes = cluster.can_grow and layout.learner.nodes
    return replace(layout, learner_goes_first=layout.learner.min_workers > 1 and not has_own_nodes)


def learner_fits_one_node(layout: Layout, nodes: Sequence[Node], can_grow: bool) -> bool:
    """Return whether some node can hold all the learner's workers, and leave room for the other roles."""
    learner = layout.learner
    others = [role for role in _all_roles(layout) if role is not learner]
    for index, node in enumerate(nodes):
        if has_room_for_learner(layout, node):
            left = {name: node[name] - learner.min_workers * each for name, each in learner.needs.items()}
            if can_grow or not _shortage(others, [*nodes[:index], {**node, **left}, *nodes[index + 1 :]]):
                return True
    return False


def has_room_for_learner(layout: Layout, node: Node) -> bool:
    """Return whether these resources of one node hold all the learner's workers."""
    return _room(layout.learner, node) >= layout.learner.min_workers


def _all_roles(layout: Layout) -> list[Role]:
    """Return the layout's roles, and those of the tools that leave the driver's node."""
    services = make_task(layout.recipe).services(trains=layout.learner.min_workers > 0)
    return layout.roles + [role for each in tools_of(services).values() if (role := tool_role(layout, each))]


def _shortage(roles: Sequence[Role], nodes: Sequence[Node]) -> str | None:
    """Return why the nodes certainly cannot hold each role's fewest workers, or None if they may."""
    needed: dict[str, float] = defaultdict(float)
    for role in (each for each in roles if each.needs and each.min_workers):
        if (room := sum(_room(role, node) for node in nodes)) < role.min_workers:
            return (
                f"the {role.name} asks for {role.min_workers} x ({role.describe_needs()}), "
                f"and the nodes have room for {room}"
            )
        for name, amount in role.needs.items():
            needed[name] += role.min_workers * amount
    for name, amount in needed.items():
        if amount > (total := sum(node.get(name, 0) for node in nodes)) + _ROUNDING:
            return f"together they ask for {amount:g} {name}, and the nodes have {total:g}"
    return None


def _room(role: Role, node: Node) -> int:
    """Return how many of the role's workers the node can hold."""
    return min(math.floor(node.get(name, 0) / amount + _ROUNDING) for name, amount in role.needs.items())
