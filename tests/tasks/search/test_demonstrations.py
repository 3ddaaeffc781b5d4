import asyncio

import pytest

from raypipe.config.method import WarmStartConfig
from raypipe.problem import Evidence, Passage, Problem
from raypipe.tasks.search.demonstrations import derive, play_all, read_scripts
from raypipe.util.errors import InputError
from tests.scripted import scripted_agent

ANN, OSLO = Evidence("Ann (poet)", "Ann was born in Oslo."), Evidence("Oslo", "Oslo lies on the Alna.")
TWO_HOPS = Problem("d", "0", "Which river passes Ann's birthplace?", ("Alna",), (OSLO, ANN))
ONE = WarmStartConfig(demonstrations=1)


def by_name(query):
    return [Passage("0", item.title, item.text) for item in (ANN, OSLO) if item.title.startswith(query)]


def actions(tokenizer, path):
    return [tokenizer.decode(node.action_ids) for node in path[1:]]


def test_derived_searches_use_only_what_the_agent_has_read(tokenizer):
    (path,) = asyncio.run(derive(scripted_agent(tokenizer, [], by_name)[0].env, [TWO_HOPS], ONE, seed=0))
    assert actions(tokenizer, path) == [
        "<search> Ann </search>",
        "<search> Oslo </search>",
        "<answer> Alna </answer>",
    ]
    assert OSLO.text in tokenizer.decode(path[2].observation_ids)


def test_evidence_that_search_does_not_find_is_not_demonstrated(tokenizer):
    with pytest.raises(InputError, match="Only 0 of 1"):
        asyncio.run(derive(scripted_agent(tokenizer, [])[0].env, [TWO_HOPS], ONE, seed=0))


def test_a_gold_answer_stands_in_for_evidence_only_as_whole_words(tokenizer):
    env = scripted_agent(tokenizer, [], [Passage("0", "Ann", "Born in 1945, in OSLO.")])[0].env
    assert len(asyncio.run(derive(env, [Problem("d", "0", "Where?", ("Oslo",))], ONE, seed=0))) == 1
    part = [Problem("d", "0", "How old?", ("45",))]
    with pytest.raises(InputError, match="Only 0 of 1"):
        asyncio.run(derive(env, part, ONE, seed=0))
    assert len(asyncio.run(derive(env, part, ONE, 0, "published"))) == 1


def test_demonstrations_from_a_file(tokenizer, tmp_path):
    file = tmp_path / "demos.jsonl"
    file.write_text('{"question": "Q", "searches": ["Ann"], "thoughts": ["a", "b"], "answer": "Oslo"}\n')
    (path,) = asyncio.run(
        play_all(scripted_agent(tokenizer, [], by_name, think=True)[0].env, read_scripts(str(file)))
    )
    assert actions(tokenizer, path) == [
        "<think> a </think>\n<search> Ann </search>",
        "<think> b </think>\n<answer> Oslo </answer>",
    ]


def test_a_demonstration_that_breaks_a_limit_is_named(tokenizer, tmp_path):
    file = tmp_path / "demos.jsonl"
    file.write_text('\n{"question": "Q", "searches": ["a", "b"], "answer": "c"}\n')
    with pytest.raises(InputError, match=r"line 2.*turn_limit"):
        asyncio.run(play_all(scripted_agent(tokenizer, [], max_turns=1)[0].env, read_scripts(str(file))))


def test_without_evidence_the_question_is_searched_if_that_finds_the_answer(tokenizer):
    problems = [Problem("d", "0", "Ann", ("Bergen",)), Problem("d", "1", "Ann", ("Oslo",))]
    for seed in range(3):
        (path,) = asyncio.run(derive(scripted_agent(tokenizer, [], by_name)[0].env, problems, ONE, seed))
        assert actions(tokenizer, path) == ["<search> Ann </search>", "<answer> Oslo </answer>"]


def test_an_abstention_is_demonstrated_only_after_a_search_that_finds_nothing(tokenizer):
    missing = Problem("d", "1", "Where was Bo born?", ("Bergen",), (Evidence("Bo", "Bo is of Bergen."),))
    env, config = scripted_agent(tokenizer, [], by_name, dialect="bapo")[0].env, {"demonstrations": 2}
    paths = asyncio.run(derive(env, [TWO_HOPS, missing], WarmStartConfig(**config, abstentions=1), 0))
    assert sorted(actions(tokenizer, path)[-2:] for path in paths) == [
        ["<search> Bo </search>", r"<answer> \boxed{ I don't know } </answer>"],
        ["<search> Oslo </search>", r"<answer> \boxed{ Alna } </answer>"],
    ]
    with pytest.raises(InputError, match="Only 1 of 2 demonstrations that abstain"):
        asyncio.run(derive(env, [TWO_HOPS, missing], WarmStartConfig(**config, abstentions=2), 0))


def test_only_a_share_of_the_demonstrations_search(tokenizer):
    env, config = scripted_agent(tokenizer, [], by_name)[0].env, WarmStartConfig(demonstrations=8)
    paths = asyncio.run(derive(env, [TWO_HOPS] * 8, config, seed=0, search_share=0.25))
    assert sorted(len(actions(tokenizer, path)) for path in paths) == [1] * 6 + [3] * 2
    assert {actions(tokenizer, path)[-1] for path in paths} == {"<answer> Alna </answer>"}
