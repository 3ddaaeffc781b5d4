"""A sample of a run's groups, as text for the explorer."""

import difflib
import random
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
from tokenizers import Tokenizer

from raypipe.config.method import OutcomeConfig, SearchRewardConfig
from raypipe.config.recipe import Recipe
from raypipe.data.mixing import member_of
from raypipe.reporting.viewing.forks import fork_reasons
from raypipe.store.stored import StoredRun
from raypipe.tasks.base import Task
from raypipe.tree import Group, Node, Tree, tokens_of
from raypipe.tree_arrow import from_table
from raypipe.util.errors import InputError

GROUPS = 600
_MIN_STEPS = 60
_TOKENS_PER_GROUP = 4000  # The average budget. If groups are larger, fewer are sampled.

Decode = Callable[[list[int]], str]


def sample_groups(run: StoredRun, most: int = GROUPS, steps: Sequence[int] = ()) -> list[Group]:
    """Return about `most` random groups from `steps`, or else from evenly spaced steps.

    Only the files of those steps are read.
    """
    trained = run.summary.get("steps", 0) if run.summary.get("job") == "train" else 0
    if absent := [step for step in steps if not 1 <= step <= trained]:
        raise InputError(f"{run.shown} has trained {trained} steps, so it has no step {absent[0]}.")
    count = min(trained, most, max(_MIN_STEPS, most // run.recipe.flow.groups_per_step))
    spaced = (trained - round(n * (trained - 1) / max(1, count - 1)) for n in range(count))
    chosen, groups = sorted(set(steps or spaced)), []
    for step in chosen:
        if table := run.trees(step):
            groups += from_table(_sample_table(table, max(1, most // len(chosen)), random.Random(step)))
    return groups


def explored(run: StoredRun, groups: Sequence[Group], name: str = "") -> list[dict[str, Any]]:
    """Return the groups as the explorer shows them, with their tokens decoded."""
    decode = _decoder(run) if groups else str
    members = run.recipe.members
    return [
        {
            "run": name,
            "step": group.step,
            "id": group.id,
            "problem_id": group.problem_id,
            "problem": f"{group.problem_id} of {group.dataset}",
            "trees": [
                _tree(group, tree, members.get(member_of(group.dataset), run.recipe), decode, run.task)
                for tree in group.trees
            ],
        }
        for group in groups
    ]


def _sample_table(table: pa.Table, max_groups: int, rng: random.Random) -> pa.Table:
    """Return the rows of up to `max_groups` random groups, or of fewer if they exceed the token budget."""
    tokens = pc.add(*(pc.list_value_length(table[name]) for name in ("action_ids", "observation_ids")))
    sizes = pa.table({"group": table["group"], "n": tokens}).group_by("group").aggregate([("n", "sum")])
    # Budget by the mean size, so that a long group is as likely to be sampled as a short one.
    fitting = max(1, int(max_groups * _TOKENS_PER_GROUP / pc.mean(sizes["n_sum"]).as_py()))
    taken = rng.sample(sorted(sizes["group"].to_pylist()), min(max_groups, fitting, len(sizes)))
    return table.filter(pc.is_in(table["group"], pa.array(taken)))


def _decoder(run: StoredRun) -> Decode:
    folder = run.folder / "tokenizer"
    try:
        if "tokenizer.json" in folder.names():  # Read directly, since transformers takes seconds to import.
            tokenizer = Tokenizer.from_str(folder.read("tokenizer.json").decode())
            return lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
        from transformers import AutoTokenizer

        with tempfile.TemporaryDirectory() as scratch:
            for name in folder.names():
                Path(scratch, name).write_bytes(folder.read(name))
            loaded: Any = AutoTokenizer.from_pretrained(scratch)
        return loaded.decode
    except Exception as error:  # tokenizers raises plain Exceptions.
        raise InputError(f"Cannot read the tokenizer of {run.shown}: {error}") from None


def _tree(group: Group, tree: Tree, recipe: Recipe, decode: Decode, task: Task) -> dict[str, Any]:
    nodes = [_node(node, tree.nodes[0], decode, task) for node in tree.nodes]
    for number, reason in fork_reasons(group, tree, recipe.expansion).items():
        nodes[number]["fork"] = reason
    for node, shown in zip(tree.nodes, nodes, strict=True):
        if node.kept:
            shown["verdict"] = _verdict(node, recipe)
        if node.context_kept is not None and node.parent is not None:
            before = len(tokens_of(tree.path(node.parent))) + len(node.action_ids)
            shown["rewrite"] = {"kept": node.context_kept, "of": before, "added": len(node.observation_ids)}
    return {"origin": tree.origin, "nodes": nodes}


def _verdict(leaf: Node, recipe: Recipe) -> str | None:
    """Return "right", "wrong" or "abstained", or None if the recipe does not say what is right."""
    parts = leaf.reward_parts or {}
    if isinstance(recipe.reward, SearchRewardConfig):
        score, needed = parts.get(recipe.reward.metric), 1.0
    elif recipe.reward.kind in ("tests", "learned"):
        score, needed = parts.get("solved"), 1.0
    elif isinstance(recipe.expansion, OutcomeConfig):
        score, needed = leaf.reward, recipe.expansion.success
    else:
        return None
    if score is None:
        return None
    return "right" if score >= needed else "abstained" if parts.get("idk") else "wrong"


def _node(node: Node, root: Node, decode: Decode, task: Task) -> dict[str, Any]:
    shown: dict[str, Any] = {
        "parent": node.parent,
        "wrote": decode(node.action_ids),
        "given": decode(node.observation_ids),
        "tokens": len(node.action_ids),
        "versions": sorted(set(node.versions)),
        "ended": node.finish_reason,
        "info": node.info,
    }
    if "messages" in root.info:
        shown["calls"] = [call.name for call in task.tool_calls(node) if call.outputs]
    if node.kept:
        shown |= {
            "kept": True,
            "reward": node.reward,
            "parts": node.reward_parts,
            "advantage": node.advantage,
        }
    if None not in (answers := (task.revised_answer(root), task.answer_of(node))):
        before, after = (str(answer).splitlines() for answer in answers)
        shown["diff"] = list(difflib.unified_diff(before, after, n=len(before), lineterm=""))[3:]
    return shown
