"""Plays an agent's groups in this process, against any engine."""

import asyncio
import textwrap
from functools import partial

from raypipe.agent import Agent, AgentLog
from raypipe.config.loading import make_recipe
from raypipe.problem import Problem
from raypipe.protocols.engine import Completion
from raypipe.protocols.reward import EarlyScores, score_paths
from raypipe.tasks.families import make_task
from raypipe.tree import Group
from tests.tasks.conversation.episodes import sampled

PROBLEM = Problem("quiz", "1", "What is 3 + 4?", ("7",))
# Plain HTTP, since importing `openai` takes a second for each agent.
CLIENT = """
import asyncio, json, os, pathlib, signal, subprocess, time, urllib.error, urllib.request

def call(base_url, key, messages, **settings):
    messages = [{"role": "user", "content": messages}] if isinstance(messages, str) else messages
    body = json.dumps({"messages": messages} | settings).encode()
    request = urllib.request.Request(f"{base_url}/chat/completions", body, {"Authorization": f"Bearer {key}"})
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]

def turn():
    "Count the runs, in all processes."
    for number in range(1000):
        try:
            pathlib.Path(__file__).with_name(f"run{number}").mkdir()
            return number
        except FileExistsError:
            pass
"""


class Saying:
    """An engine that answers with `say(prompt, seed)`, or else with a number that depends on the seed."""

    def __init__(self, tokenizer, say=None):
        self.tokenizer, self.requests = tokenizer, []
        self.say = say or (lambda prompt, seed: f"{seed % 10**6:06}")

    async def generate(self, request):
        self.requests.append(request)
        text = self.say(self.tokenizer.decode(request.prompt_ids), request.seed)
        ids = sampled(self.tokenizer, f"{await text if asyncio.iscoroutine(text) else text}<|im_end|>")
        return Completion(ids, [-0.25] * len(ids), [0] * len(ids), "eos")


def task_of(tokenizer, folder, source, *overrides):
    (folder / "mine.py").write_text(CLIENT + textwrap.dedent(source))
    values = {
        "model": {"name": tokenizer.pretrained.name_or_path},
        "data": {"train": "unread.jsonl"},
        "env": {"kind": "agent", "file": str(folder / "mine.py"), "max_action_tokens": 200},
    }
    return make_task(make_recipe(values, overrides, "The recipe"))


def in_env(task, engine, tokenizer, work):
    async def go():
        env = task.make_env(tokenizer, {})
        try:
            return await work(Agent(engine, env, 1.0, AgentLog()))
        finally:
            await env.close()

    return asyncio.run(go())


def grow(task, engine, tokenizer, problem=PROBLEM):
    """A scored group, as a generator and a judge make it."""

    async def work(agent):
        reward = task.make_reward({})
        early = EarlyScores(partial(reward.score, problem))
        agent = Agent(engine, agent.env, 1.0, agent.log, early.reward_of)
        early.store(group := Group(0, "quiz", "1", 0, await task.make_expansion().grow(agent, problem, 0)))
        await score_paths(reward, problem, group.unscored_paths())
        return group

    return in_env(task, engine, tokenizer, work)
