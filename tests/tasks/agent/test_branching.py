"""Forks of an existing agent, and the gradient of its calls."""

import asyncio
import json

import pytest
import torch

from raypipe.config.roles import GeneratorConfig
from raypipe.engines.torch_engine import TorchEngine
from raypipe.learning.packing import pack_paths, paths_of
from raypipe.learning.scorer import Scorer
from raypipe.reporting.batch_metrics import batch_metrics
from raypipe.tree import tokens_of
from raypipe.util.errors import InputError
from tests.tasks.agent.playing import Saying, grow, task_of
from tests.tiny import plain_logprobs, tiny_model

# Its answer is all that it saw, so a leaf shows whether its path is the episode that was played.
AGENT = """
    def run(problem, base_url, key):
        number, messages, seen = turn(), [], []
        for step in range(4):
            messages.append({"role": "user", "content": f"Step {step} {number * (step == VARIES)}"})
            messages.append(call(base_url, key, messages))
            seen += [each["content"] for each in messages[-2:]]
        return json.dumps(seen)
"""
TREES = ("env.replay=true", "expansion={kind: random, trees: 1, branches: 4, rounds: 2}")
OUTCOME = ("env.replay=true", "expansion={kind: outcome, budget: 4}", "advantage=group")


def check_paths(group, engine, tokenizer):
    """Each path holds its own episode, and each action follows the prompt that it was sampled after."""
    prompts = {f"{request.seed % 10**6:06}": request.prompt_ids for request in engine.requests}
    for path in group.kept_paths():
        shown = [each["content"] for node in path for each in node.info["messages"]]
        assert shown == json.loads(path[-1].info["answer"])
        for index, node in enumerate(path[1:], 1):
            assert tokens_of(path[:index]) == prompts[tokenizer.decode_action(node.action_ids)]


@pytest.mark.parametrize("settings", [TREES, OUTCOME])
def test_a_fork_replays_its_calls_and_samples_only_the_rest(settings, qwen, tmp_path):
    task = task_of(qwen, tmp_path, AGENT.replace("VARIES", "-1"), *settings)
    check_paths(group := grow(task, engine := Saying(qwen), qwen), engine, qwen)
    cost, tokens = task.cost(group.nodes()), 7
    assert cost["generated_tokens"] == tokens * len(engine.requests) and cost["early_forks"] == 0
    assert cost["replayed_tokens"] == tokens * (4 * len(group.kept_paths()) - len(engine.requests)) > 0
    assert sum(bool(node.action_ids) for node in group.nodes()) == len(engine.requests)
    next(node for node in group.nodes() if node.action_ids).info["is_replayed"] = True
    assert batch_metrics([group], 0, task)["rollout/flat_tokens"] == tokens * (len(engine.requests) - 1)


@pytest.mark.parametrize("settings", [TREES, OUTCOME])
@pytest.mark.parametrize("varies", [0, 1, 2])
def test_a_call_that_differs_from_the_record_forks_there(varies, settings, qwen, tmp_path):
    task = task_of(qwen, tmp_path, AGENT.replace("VARIES", str(varies)), *settings)
    check_paths(group := grow(task, engine := Saying(qwen), qwen), engine, qwen)
    cost, paths = task.cost(group.nodes()), group.kept_paths()
    assert cost["early_forks"] > 0 and cost["generated_tokens"] == 7 * len(engine.requests)
    assert len({id(path[varies]) for path in paths}) == len(paths) > 3


def test_concurrent_calls_stay_in_one_tree_and_a_node_shows_only_what_is_new(qwen, tmp_path):
    source = """
        async def run(problem, base_url, key):
            first, *_ = await asyncio.gather(*(asyncio.to_thread(call, base_url, key, n) for n in "abc"))
            asked, more = ({"role": "user", "content": text} for text in ("a", "Sum up."))
            call(base_url, key, [asked, first, more])
            return 0
    """
    engine = Saying(qwen, lambda prompt, seed: asyncio.sleep(0.2 + seed % 5 / 100, f"{seed % 10**6:06}"))
    group = grow(task_of(qwen, tmp_path, source, *TREES), engine, qwen)
    assert len(group.trees) == 1 and len(group.kept_paths()) == 9
    assert {path[3].info["messages"][1]["content"] for path in group.kept_paths()} == {"Sum up."}


def test_a_failed_first_episode_does_not_spend_the_budget_of_forks(qwen, tmp_path):
    source = AGENT.replace("VARIES", "-1").replace(
        "json.dumps(seen)", "json.dumps(seen) if number else 1 / 0"
    )
    check_paths(
        group := grow(task_of(qwen, tmp_path, source, *OUTCOME), engine := Saying(qwen), qwen), engine, qwen
    )
    assert len(group.kept_paths()) > 3


def test_forks_need_the_recipes_consent(qwen, tmp_path):
    assert task_of(qwen, tmp_path, "").recipe.expansion.kind == "chains"
    for settings in (TREES, OUTCOME):
        with pytest.raises(InputError, match=r"set env\.replay=true"):
            task_of(qwen, tmp_path, "", *settings[1:])


def test_a_summary_a_retry_and_sub_agents_give_the_gradient_of_a_call_at_a_time(qwen, tmp_path):
    source = """
        async def run(problem, base_url, key):
            def ask(messages):
                return asyncio.to_thread(call, base_url, key, messages, max_tokens=5)

            history = [{"role": "user", "content": problem.question}]
            await ask(history)
            history += [await ask(history), {"role": "user", "content": "Sum that up."}]
            summary = (await ask(history))["content"]
            jobs = [[{"role": "system", "content": n}, {"role": "user", "content": summary}] for n in "ab"]
            reports = [each["content"] for each in await asyncio.gather(*map(ask, jobs))]
            return sum(map(ord, (await ask(f"{summary} {reports}"))["content"])) / 1000
    """
    model, sampled = tiny_model(vocab_size=len(qwen.pretrained)), {}

    class Watched(TorchEngine):
        async def generate(self, request):
            completion = await super().generate(request)
            sampled[id(completion.ids)] = request.prompt_ids
            return completion

    engine = Watched(tiny_model(vocab_size=len(qwen.pretrained)), qwen, GeneratorConfig(cache_tokens=8192))
    group = grow(task_of(qwen, tmp_path, source, *TREES), engine, qwen)
    episodes = [(path, path[-1].reward - 0.3) for path in group.kept_paths()]
    assert [len(path) for path, _ in episodes] == [7] * 9 and len(sampled) < 6 * 9

    def gradient(loss):
        return torch.cat([each.flatten() for each in torch.autograd.grad(loss, list(model.parameters()))])

    def logprob_of(prompt, ids):
        return plain_logprobs(model, prompt + ids)[len(prompt) - 1 : -1][range(len(ids)), ids].sum()

    by_call = sum(
        advantage * logprob_of(sampled[id(node.action_ids)], node.action_ids)
        for path, advantage in episodes
        for node in path[1:]
    )
    expected, packed, scorer = gradient(by_call), 0, Scorer(model)
    for pack in pack_paths([each for episode in episodes for each in paths_of(*episode)], 4096):
        logprobs, _ = scorer(pack, 1.0)
        recorded = torch.tensor([each for path in pack.paths for each in path.sampler_logprobs])
        assert (logprobs - recorded).abs().max() < 1e-4
        packed += logprobs @ torch.tensor([path.advantage for path in pack.paths for _ in path.written])
    assert (gradient(packed) - expected).norm() < 1e-5 * expected.norm()
