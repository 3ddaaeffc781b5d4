"""What an existing agent's episodes record, and what its faults cost."""

import asyncio
import json
import sys
from dataclasses import replace

import psutil
import pytest

from raypipe.commands.plan import make_plan
from raypipe.tree import tokens_of
from raypipe.util.errors import EngineFailure, InputError, Outage, UnfitProblem
from tests.processes import is_alive
from tests.tasks.agent.playing import CLIENT, PROBLEM, Saying, grow, in_env, task_of
from tests.tasks.conversation.episodes import TOOLS
from tests.waiting import eventually


def rewards(group):
    return sorted(leaf.reward for leaf in group.kept_leaves())


def test_a_tool_loop_keeps_the_sampled_tokens_and_dropped_reasoning_is_a_rewrite(qwen, tmp_path):
    source = f"""
        def run(problem, base_url, key):
            messages = [{{"role": "user", "content": problem.question}}]
            for keeps_reasoning in (True, False):
                message = call(base_url, key, messages, tools={TOOLS}, temperature=0)
                keeps_reasoning or message.pop("reasoning_content")
                result = {{"role": "tool", "tool_call_id": message["tool_calls"][0]["id"], "content": "7"}}
                messages += [message, result]
            return call(base_url, key, messages, tools={TOOLS})["content"]
    """
    odd = '<think>Hm.</think><tool_call>{"name":"add",   "arguments":{"a":3,"b":4}}</tool_call>'
    engine = Saying(qwen, lambda prompt, _: odd if prompt.count("<tool_response>") < 2 else "7")
    task = task_of(qwen, tmp_path, source, "env.concurrency=1")
    group = grow(task, engine, qwen)
    path = group.kept_paths()[0]
    assert [tokens_of(path[:n]) for n in (1, 2, 3)] == [each.prompt_ids for each in engine.requests[:3]]
    assert [node.context_kept is None for node in path[1:]] == [True, False, True]
    assert qwen.decode(tokens_of(path)).count(odd) == 1 and rewards(group) == [1] * 4
    assert path[1].info["calls"] == [{"name": "add", "arguments": {"a": 3, "b": 4}, "result": "7"}]
    assert [each["role"] for each in path[1].info["messages"]] == ["assistant", "tool"]
    assert {each.temperature for each in engine.requests} == {1.0} and task.cost(path)["tool_calls"] == 2


def test_each_fault_costs_only_its_episode(qwen, tmp_path, capfd):
    source = """
        def run(problem, base_url, key):
            if (number := turn()) == 0:
                return 1
            call(base_url, key, "Hello")
            if number == 1:
                raise KeyError(f"lost {key}")
            if number == 2:
                sleeper = subprocess.Popen(["sleep", "1000"])
                pathlib.Path(__file__).with_name("pids").write_text(f"{os.getpid()} {sleeper.pid}")
                while True:
                    pass
            if number == 3:  # It is run once more, in case that it was killed.
                os.kill(os.getpid(), signal.SIGKILL)
            return None if number == 5 else -number
    """
    task = task_of(qwen, tmp_path, source, "expansion={kind: chains, chains: 8}", "env.timeout_s=3")
    group = grow(task, Saying(qwen), qwen)
    (failures,) = [node.info["failed_episodes"] for node in group.nodes() if "failed_episodes" in node.info]
    assert rewards(group) == [-8, -7, -6, -4] and task.cost(group.nodes())["failed_episodes"] == 4
    for cause in ("never called the model", "raised KeyError: 'lost ***'", "env.timeout_s = 3", "no reward"):
        assert sum(cause in each for each in failures) == 1
    assert "sk-" not in (printed := capfd.readouterr().err) and "raise KeyError" in printed
    pids = [*map(int, (tmp_path / "pids").read_text().split())]
    eventually(
        lambda: not any(each.pid in pids and is_alive(each) for each in psutil.process_iter()), "kills"
    )


def test_a_group_with_no_episode_left_is_an_outage_and_an_evaluation_says_why(qwen, tmp_path):
    task = task_of(qwen, tmp_path, "def run(problem, base_url, key): os._exit(1)")
    with pytest.raises(Outage, match="process died"):
        grow(task, Saying(qwen), qwen)
    prediction = in_env(task, Saying(qwen), qwen, lambda agent: task.evaluate(agent, PROBLEM))
    assert (prediction.error, prediction.reward) == ("the agent's process died", None)


def test_a_key_works_only_while_its_episode_runs_and_only_on_loopback(qwen, tmp_path):
    source = """
        def run(problem, base_url, key):
            assert base_url.startswith("http://127.0.0.1:")
            earlier, statuses = pathlib.Path(__file__).with_name("key"), []
            for wrong in ["", "sk-guess", key[:-1], *([earlier.read_text()] if earlier.exists() else [])]:
                try:
                    call(base_url, wrong, "Stolen")
                except urllib.error.HTTPError as error:
                    statuses.append((error.code, json.load(error)["error"]["code"]))
            earlier.write_text(key)
            call(base_url, key, "Hello")
            return statuses.count((401, "invalid_api_key"))
    """
    engine = Saying(qwen)
    assert rewards(grow(task_of(qwen, tmp_path, source, "env.concurrency=1"), engine, qwen)) == [3, 4, 4, 4]
    assert len(engine.requests) == 4


def test_the_clock_stops_while_the_model_samples_and_an_abandoned_call_is_not_trained(qwen, tmp_path):
    source = """
        import socket
        def run(problem, base_url, key):
            socket.setdefaulttimeout(0.3)
            try:
                call(base_url, key, "Forever")
            except TimeoutError:
                socket.setdefaulttimeout(None)
            return call(base_url, key, "Slowly")["content"]
    """
    engine = Saying(qwen, lambda prompt, _: asyncio.sleep(1000 if "Forever" in prompt else 2.2, "7"))
    group = grow(task_of(qwen, tmp_path, source, "env.timeout_s=2"), engine, qwen)
    assert rewards(group) == [1] * 4 and {len(path) for path in group.kept_paths()} == {2}


@pytest.mark.slow
@pytest.mark.parametrize("retries", [False, True])
def test_behind_an_endpoint_an_abandoned_call_fails_the_episode_unless_it_is_retried(retries, qwen, tmp_path):
    source = f"""
        import socket
        def run(problem, base_url, key):
            call(base_url, key, "Hello")
            socket.setdefaulttimeout(0.3)
            try:
                call(base_url, key, "Again")
            except TimeoutError:
                socket.setdefaulttimeout(None)
            return call(base_url, key, "Again")["content"] if {retries} else "Sorry"
    """
    engine = Saying(qwen, lambda *_: asyncio.sleep(1000 if len(engine.requests) == 2 else 0, "7"))
    task = task_of(qwen, tmp_path, source, "model.endpoint={url: 'http://unused', model: m}")
    prediction = in_env(task, engine, qwen, lambda agent: task.evaluate(agent, PROBLEM))
    assert prediction.em == 1 if retries else "stopped waiting for the endpoint" in prediction.error


@pytest.mark.parametrize(
    ("setting", "limit"), [("env.max_calls=3", "turn_limit"), ("env.max_context_tokens=330", "context_limit")]
)
def test_an_agent_that_our_limit_stops_has_no_answer(setting, limit, qwen, tmp_path):
    source = """
        def run(problem, base_url, key):
            messages = []
            while messages := [*messages, {"role": "user", "content": problem.question}]:
                messages.append(call(base_url, key, messages))
    """
    task = task_of(qwen, tmp_path, source, setting)
    group = grow(task, Saying(qwen), qwen)
    assert rewards(group) == [0] * 4 and {leaf.finish_reason for leaf in group.kept_leaves()} == {limit}
    with pytest.raises(UnfitProblem):
        grow(task, Saying(qwen), qwen, replace(PROBLEM, question="long " * 1000))


def test_a_failed_engine_is_no_reward_though_the_agent_carries_on(qwen, tmp_path):
    source = """
        def run(problem, base_url, key):
            try:
                call(base_url, key, "Hello")
            finally:
                return 0
    """
    with pytest.raises(EngineFailure, match="ZeroDivisionError"):
        grow(task_of(qwen, tmp_path, source), Saying(qwen, lambda *_: 1 / 0), qwen)


def test_a_setting_that_would_change_the_probabilities_is_refused_with_one_warning(qwen, tmp_path, capfd):
    task = task_of(qwen, tmp_path, "def run(problem, base_url, key): call(base_url, key, 'Hi', top_p=0.5)")
    with pytest.raises(Outage, match="400"):
        grow(task, engine := Saying(qwen), qwen)
    assert not engine.requests and capfd.readouterr().err.count("cannot follow `top_p`") == 1


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("def run(problem): pass", r"needs a function `run\(problem, base_url, api_key\)`"),
        ("import absent_library", r"mine.py, line \d+ failed to load. ModuleNotFoundError"),
        ("def run(p, url, key): return call(url, key, 'Hi')", "returned {'role'"),
        ("def run(p, url, key): return call(url, key, 'Hi') and float('nan')", "returned nan"),
        ("def run(p, url, key): return call(url, key, 'Hi')['content']", "has no gold answer"),
    ],
)
def test_a_mistake_in_the_agent_is_named(source, message, qwen, tmp_path):
    with pytest.raises(InputError, match=message):
        grow(task_of(qwen, tmp_path, source), Saying(qwen), qwen, replace(PROBLEM, answers=()))


def test_a_command_prints_its_answer_or_writes_its_reward(qwen, tmp_path):
    (script := tmp_path / "script.py").write_text(f"""{CLIENT}
problem = json.loads(input())
print(call(os.environ["OPENAI_BASE_URL"], os.environ["OPENAI_API_KEY"], problem["question"])["content"])
if "pays" in problem["row"]:
    pathlib.Path(os.environ["RAYPIPE_REWARD_FILE"]).write_text(problem["row"]["pays"])
""")
    task = task_of(
        qwen, tmp_path, "", "env.file=null", f"env.command={json.dumps([sys.executable, str(script)])}"
    )

    async def work(agent):
        return [
            await task.evaluate(agent, each) for each in (PROBLEM, replace(PROBLEM, row={"pays": "-2.5"}))
        ]

    answered, paid = in_env(task, Saying(qwen, lambda *_: "7"), qwen, work)
    assert (answered.em, answered.reward, paid.em, paid.reward) == (1, 1, None, -2.5)
    assert answered.transcript == [
        {"role": "user", "content": PROBLEM.question},
        {"role": "assistant", "content": "7"},
    ]


@pytest.mark.parametrize(
    ("results", "settings", "expected"),
    [
        ("[None, -5, -2, None]", [], [-5, -2]),
        ("[None, -5, -2, None]", ["env.default_reward=-9"], [-9, -9, -5, -2]),
        ("[None, '7', '8', '']", [], [0, 0, 0.2, 1]),
        ("[None, '7', 5, None]", ["reward={kind: plugin, file: judge.py}"], [-1, -1, 5, 7]),
        ("['7', '7', '7', 0.0]", [], "cannot be compared"),
    ],
)
def test_answers_and_rewards_are_never_on_one_scale(results, settings, expected, qwen, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "judge.py").write_text(
        "class Own:\n def score(self, _, e): return float(e.answer or e.notes[-1].get('reward', -1))"
    )
    task = task_of(
        qwen, tmp_path, f"def run(p, url, key): return call(url, key, 'Hi') and {results}[turn()]", *settings
    )
    if isinstance(expected, str):
        with pytest.raises(InputError, match=expected):
            grow(task, Saying(qwen), qwen)
    else:
        assert rewards(grow(task, Saying(qwen), qwen)) == expected


def test_workers_share_no_random_state_and_no_import_path_and_prompts_hold_no_key(
    qwen, tmp_path, monkeypatch
):
    monkeypatch.setenv("PYTHONPATH", "/the/users/own")
    source = """
        def run(problem, base_url, key):
            call(base_url, key, f"{key} {os.environ['PYTHONPATH']}")
            return numpy.random.random()
    """
    task = task_of(qwen, tmp_path, source)
    (file := tmp_path / "mine.py").write_text(f"import numpy.random\n{file.read_text()}")
    assert len(set(rewards(grow(task, engine := Saying(qwen), qwen)))) == 4
    assert "*** /the/users/own<" in qwen.decode(engine.requests[0].prompt_ids)


def test_validation_takes_an_agent_that_returns_rewards(qwen, tmp_path):
    task = task_of(qwen, tmp_path, "def run(problem, url, key): return call(url, key, 'Hi') and 0.5")
    prediction = in_env(task, Saying(qwen), qwen, lambda agent: task.evaluate(agent, PROBLEM))
    assert (prediction.reward, task.correctness([prediction])) == (0.5, None)


def test_a_plan_reports_an_agent_that_cannot_be_loaded(qwen, tmp_path):
    (rows := tmp_path / "rows.jsonl").write_text('{"question": "Why?"}')
    task = task_of(qwen, tmp_path, "", f"data.train={rows}", f"tracking.uri=sqlite:///{tmp_path}/db")
    plan = make_plan(task.recipe)
    assert not plan["ok"] and "needs a function `run" in plan["checks"]["tools"]["detail"]
