"""Says why each fork of a tree is where it is, from the recipe and from what the tree stores."""

from raypipe.config.method import ExpansionConfig, OutcomeConfig, RandomExpansionConfig, ThompsonConfig
from raypipe.tree import Tree

_SELECTIONS = {
    "thompson": "had the highest draw, each from its own Beta distribution",
    "greedy": "had the highest expected quality",
    "uniform": "was drawn at random",
}


def fork_reasons(tree: Tree, config: ExpansionConfig, group: int) -> dict[int, str]:
    """Return a sentence for each node that begins a fork, by the node's id."""
    if isinstance(config, ThompsonConfig):
        chosen = "the start" if tree.origin == "start" else f"program {group}.{tree.origin}"
        return {0: f"Of the candidates to refine, {chosen} {_SELECTIONS[config.selection]}."}
    # A chain's nodes have consecutive ids, so a fork begins wherever a node does not follow its parent.
    starts = [number for number, node in enumerate(tree.nodes) if node.parent not in (None, number - 1)]
    if isinstance(config, RandomExpansionConfig):
        return _random_reasons(tree, starts, config)
    if isinstance(config, OutcomeConfig):
        unknown = dict.fromkeys(starts, "It is a fork by outcome, whose source this run did not record.")
        noted = tree.nodes[0].info.get("forks", ())
        return unknown | {each["node"]: _outcome_reason(group, **each) for each in noted}
    return dict.fromkeys(starts, "The expansion's plug-in placed it.")


def _random_reasons(tree: Tree, starts: list[int], config: RandomExpansionConfig) -> dict[int, str]:
    reasons = {}
    for index, start in enumerate(starts):
        earlier_rounds = index // config.branches
        before_round = Tree(tree.nodes[: starts[earlier_rounds * config.branches]])
        choices = len(before_round.inner_nodes())
        drawn = f"drew its place at random from {choices} nodes" if choices > 1 else "had only the prompt"
        reasons[start] = f"Round {earlier_rounds + 1} of {config.rounds} {drawn}, whatever the rewards."
    return reasons


def _outcome_reason(group: int, node: int, source: str, why: str, depth: float) -> str:
    path = f"Path {group}.{source}"
    if why == "refinement":
        return f"{path} was the only success. Bisecting its turns led to a depth of {depth:.0%}."
    outcome = "failed" if why == "failure" else "succeeded"
    kept = ", which is a new chain" if node == 1 else " of its turns"
    return f"{path} {outcome}, and was drawn as the source. The depth drawn was {depth:.0%}{kept}."
