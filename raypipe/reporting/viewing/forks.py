"""Says why each fork of a tree is where it is, from the recipe and from what the group stores."""

from raypipe.config.method import ExpansionConfig, OutcomeConfig, RandomExpansionConfig, ThompsonConfig
from raypipe.expansion.outcome_forks import FORK
from raypipe.tree import Group, Tree

_SELECTIONS = {
    "thompson": "had the highest draw, each from its own Beta distribution",
    "greedy": "had the highest expected quality",
    "uniform": "was drawn at random",
}
_EARLY = " The agent did not repeat itself that far when it was run again, so the fork is earlier."


def fork_reasons(group: Group, tree: Tree, config: ExpansionConfig) -> dict[int, str]:
    """Return the reason for each fork of one of a group's trees, by the id of the fork's first node."""
    if isinstance(config, ThompsonConfig):
        chosen = "the start" if tree.origin == "start" else f"program {group.id}.{tree.origin}"
        reason = f"Of the candidates to refine, {chosen} {_SELECTIONS[config.selection]}."
        return {} if tree is group.trees[0] else {0: reason}

    first_children = {node.parent: number for number, node in reversed(list(enumerate(tree.nodes)))}
    starts = [number for number, node in enumerate(tree.nodes) if first_children[node.parent] != number]
    # The built-in expansions attach whole chains, so each chain ends just before the next one starts.
    leaves = dict(zip([1, *starts], (tree.nodes[end - 1] for end in [*starts, 0]), strict=True))
    early = {start for start, leaf in leaves.items() if leaf.info.get("forked_early")}
    if isinstance(config, RandomExpansionConfig):
        is_as_planned = len(starts) == config.rounds * config.branches and not early
        unknown = dict.fromkeys(starts, "Its place was drawn at random, whatever the rewards.")
        reasons = _random_reasons(tree, starts, config) if is_as_planned else unknown
    elif isinstance(config, OutcomeConfig):
        reasons = dict.fromkeys(starts, "It is a fork by outcome, whose source this run did not record.")
        for start, leaf in leaves.items():
            if "source" in (note := leaf.info.get(FORK, {})):
                reasons[start] = _outcome_reason(
                    _path_name(group, note["source"]), note["why"], note["depth"]
                )
    else:
        reasons = dict.fromkeys(starts, "The expansion's plug-in placed it.")
    return {start: reason + (_EARLY if start in early else "") for start, reason in reasons.items()}


def _random_reasons(tree: Tree, starts: list[int], config: RandomExpansionConfig) -> dict[int, str]:
    reasons = {}
    for index, start in enumerate(starts):
        earlier_rounds = index // config.branches
        before_round = Tree(tree.nodes[: starts[earlier_rounds * config.branches]])
        choices = len(before_round.inner_nodes())
        drawn = (
            f"drew its place at random from {choices} nodes" if choices > 1 else "could only fork the prompt"
        )
        reasons[start] = f"Round {earlier_rounds + 1} of {config.rounds} {drawn}, whatever the rewards."
    return reasons


def _path_name(group: Group, number: int) -> str:
    for tree_id, tree in enumerate(group.trees):
        for node_id, node in enumerate(tree.nodes):
            if node.info.get(FORK, {}).get("number") == number:
                return f"Path {group.id}.{tree_id}.{node_id}"
    return "An episode that is not stored"


def _outcome_reason(source: str, why: str, depth: float) -> str:
    if why == "refinement":
        return f"{source} was the only success. Bisecting its turns led to a depth of {depth:.0%}."
    outcome = "failed" if why == "failure" else "succeeded"
    kept = " of its turns, rounded down" if depth else ", which is a new chain"
    return f"{source} {outcome}, and was drawn as the source. The depth drawn was {depth:.0%}{kept}."
