"""Worked episodes, for the warm start."""

import random
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

from raypipe.config.method import Matching, WarmStartConfig
from raypipe.data.files import problem_from
from raypipe.data.matching import IDK, holds_answer
from raypipe.data.normalizing import visible
from raypipe.data.records import read_records
from raypipe.models.thoughts import OPEN
from raypipe.problem import Evidence, Passage, Problem
from raypipe.tasks.search.env import SearchEnv
from raypipe.tree import Node
from raypipe.util.errors import InputError, UnfitProblem


@dataclass(frozen=True)
class Script:
    """The searches to make before giving the problem's first answer, and a thought before each action."""

    problem: Problem
    searches: Sequence[str]
    thoughts: Sequence[str] = ()
    place: str = ""


def read_scripts(location: str, matching: Matching = "unicode") -> list[Script]:
    """Read the demonstrations in a `warm_start.file`."""
    scripts = []
    for row, record in enumerate(read_records(location)):
        searches = [] if record.first("searches") == [] else record.texts("searches")
        thoughts = record.texts("thoughts") if record.first("thoughts") else []
        if thoughts and len(thoughts) != len(searches) + 1:
            raise record.error("`thoughts` needs one for each search, and one for the answer.")
        problem = problem_from(record, "demonstrations", row, matching)
        scripts.append(Script(problem, searches, thoughts, record.place))
    return scripts


async def play(env: SearchEnv, script: Script) -> list[Node]:
    """Play a script in the environment, and return its path, with the real tool's observations."""
    actions = [*(("search", query) for query in script.searches), ("answer", script.problem.answers[0])]
    stock = [f"I need to look up {query}" for query in script.searches] + ["I can answer now."]
    thoughts = script.thoughts or (stock if env.config.think else [""] * len(actions))
    path = [await env.root(script.problem)]
    for (kind, text), thought in zip(actions, thoughts, strict=True):
        turn = env.dialect.write(kind, text, thought)
        if env.tokenizer.opens_thought(path[-1].observation_ids):
            turn = turn.removeprefix(OPEN).lstrip()
        ids = env.tokenizer.encode(turn)
        if len(ids) > env.max_action_tokens:
            raise UnfitProblem("an action is longer than env.max_action_tokens")
        outcome = await env.step(script.problem, path, ids)
        if outcome.limit or not outcome.info["well_formed"]:
            raise UnfitProblem(f"it reaches the {outcome.limit}" if outcome.limit else "its text holds a tag")
        path.append(Node(action_ids=ids, observation_ids=outcome.observation_ids, info=outcome.info))
    return path


async def play_all(env: SearchEnv, scripts: Sequence[Script]) -> list[list[Node]]:
    """Play every script. Raise InputError if one cannot be played."""
    paths = []
    for script in scripts:
        try:
            paths.append(await play(env, script))
        except UnfitProblem as error:
            raise InputError(f"{script.place}: this demonstration cannot be played: {error}.") from None
    return paths


async def derive(
    env: SearchEnv,
    problems: Sequence[Problem],
    config: WarmStartConfig,
    seed: int,
    matching: Matching = "unicode",
    search_share: float = 1.0,
) -> list[list[Node]]:
    """Derive demonstrations from random problems.

    A demonstration answers only if the search tool really finds the gold evidence. One that abstains does so
    after a search that finds none of it. If the dataset has no evidence at all, a passage that holds the gold
    answer stands in for it. Only `search_share` of those that answer keep their searches.
    """
    problems = [problem for problem in problems if problem.evidence] or [
        replace(problem, evidence=(Evidence("", problem.answers[0]),)) for problem in problems
    ]
    wanted = {"answer": (config.demonstrations or 0) - config.abstentions, "abstain": config.abstentions}
    made: Counter[str] = Counter()
    paths, unfit = [], ""
    for problem in random.Random(seed).sample(problems, len(problems)):
        if (plan := await _plan(env, problem, matching)) is None or made[plan[0]] == wanted[plan[0]]:
            continue
        kind, searches = plan
        if kind == "answer" and made[kind] >= search_share * wanted[kind]:
            searches = []
        try:
            shown = problem if kind == "answer" else replace(problem, answers=(IDK,))
            paths.append(await play(env, Script(shown, searches)))
        except UnfitProblem as error:
            unfit = f" Some could not be played, because {error}."
            continue
        made[kind] += 1
        if len(paths) == config.demonstrations:
            return paths
    if made["answer"] == wanted["answer"]:
        raise InputError(
            f"Only {made['abstain']} of {config.abstentions} demonstrations that abstain could be derived: "
            "searching rarely fails. Lower warm_start.abstentions, or set warm_start.file."
        )
    raise InputError(
        f"Only {made['answer']} of {wanted['answer']} demonstrations could be derived: searching rarely "
        "finds the gold evidence or answer. Lower warm_start.demonstrations, raise retriever.top_k, or set "
        f"warm_start.file.{unfit}"
    )


async def _plan(env: SearchEnv, problem: Problem, matching: Matching) -> tuple[str, list[str]] | None:
    """Return "answer" or "abstain" with the queries to make, or None if only some evidence can be found.

    Each query is an evidence title that the agent has read by then, or else the question.
    """
    missing, read = list(problem.evidence), problem.question.lower()
    searches: list[str] = []
    while missing and len(searches) < env.config.max_turns:
        titles = dict.fromkeys(item.title.partition(" (")[0] for item in missing)
        queries = [*(title for title in titles if title and title.lower() in read), problem.question]
        for query in queries:
            hits: list[Passage] = await env.search(query)
            left = [item for item in missing if not any(_shows(hit, item, problem, matching) for hit in hits)]
            if len(left) < len(missing):
                break
        else:
            return None if searches else ("abstain", queries[:1])
        missing = left
        searches.append(query)
        read += " ".join(f" {hit.title} {hit.text}" for hit in hits).lower()
    return None if missing else ("answer", searches)


def _shows(hit: Passage, evidence: Evidence, problem: Problem, matching: Matching) -> bool:
    """Return whether a passage holds some evidence. A gold answer in its place must be whole words."""
    if matching == "published":
        return evidence.text in hit.text
    if evidence == Evidence("", problem.answers[0]):
        return holds_answer(hit.text, [evidence.text])
    return visible(evidence.text) in visible(hit.text)
