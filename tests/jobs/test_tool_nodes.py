"""Tool actors under `tools.spread`, on a real Ray whose nodes are processes of this machine."""

import asyncio
import io
import json
import os
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import psutil
import pytest
import ray
from ray.cluster_utils import Cluster

from actors.driver.pool import GeneratorPool
from actors.driver.ray_job import RayJob
from actors.driver.roles import Roles
from actors.driver.run import run_recipe
from actors.runtime.failures import explained_cause
from actors.workers.tools import call_through
from raypipe.config.loading import load_recipe, make_recipe
from raypipe.data.records import to_json_lines
from raypipe.reporting.display import Display
from raypipe.tasks.user_code.loading import code_of
from raypipe.util.concurrency import first_of, together
from raypipe.util.errors import InputError, RunError
from tests.audit import audit
from tests.mcp_server import entry
from tests.waiting import eventually

pytestmark = pytest.mark.slow

HEAD = {"raypipe_roles": 1, "raypipe_learner": 1, "raypipe_generator": 1}
STORE_BYTES = 100_000_000
WHERE = "import ray\ndef where(turn: int): return ray.get_runtime_context().get_node_id()"


@pytest.fixture(scope="module")
def head():
    with pytest.MonkeyPatch.context() as patch:
        # Ray's dashboard would ask cloud metadata addresses where it runs.
        patch.setenv("http_proxy", "http://127.0.0.1:9")
        patch.setenv("no_proxy", "127.0.0.1,localhost")
        patch.setenv("RAY_enable_worker_prestart", "0")
        options = {"num_cpus": 4, "resources": HEAD, "object_store_memory": STORE_BYTES}
        cluster = Cluster(initialize_head=True, head_node_args=options | {"include_dashboard": False})
        try:
            patch.setenv("RAY_ADDRESS", cluster.address)
            ray.init()
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()


@pytest.fixture
def cluster(head):
    yield head
    for node in list(head.worker_nodes):
        head.remove_node(node)
    eventually(lambda: "raypipe_tool" not in ray.cluster_resources(), "Ray to forget the nodes")


def add_tool_node(cluster, cpus):
    return cluster.add_node(num_cpus=cpus, resources={"raypipe_tool": cpus}, object_store_memory=STORE_BYTES)


def lose(cluster, node):
    """Kill a node with its workers, which would outlive their raylet by a moment."""
    raylet = psutil.Process(node.all_processes["raylet"][0].process.pid)
    workers = raylet.children(recursive=True)
    cluster.remove_node(node, allow_graceful=False)
    for process in workers:
        with suppress(psutil.NoSuchProcess):
            process.kill()


@contextmanager
def only_tools(model_folder, tools, *overrides):
    """Yield a function that starts the tools of a chat recipe, and runs a scenario that calls them."""
    values = {
        "model": {"name": str(model_folder)},
        "data": {"train": "unread.jsonl"},
        "env": {"kind": "chat", "tools": tools},
        "tools": {"spread": True},
    }
    recipe = make_recipe(values, overrides, "The recipe")
    for plugin in recipe.plugins().values():
        code_of(plugin)

    async def run(scenario):
        inputs = SimpleNamespace(recipe=recipe, train=[])
        job = RayJob(inputs, os.urandom(4).hex(), Display(io.StringIO(), 1), owns_cluster=False)
        with Roles(job) as roles:
            running = asyncio.ensure_future(roles.run())
            await asyncio.sleep(0)
            call = call_through(roles._links.tools["tools"], job.services["tools"], 200)
            await first_of(running, scenario(call))

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(GeneratorPool, "resize", lambda *_: None)
        yield lambda scenario: asyncio.run(run(scenario))


def test_tools_are_spread_go_on_without_a_lost_node_and_move_to_its_successor(
    cluster, model_folder, tmp_path
):
    (tmp_path / "where.py").write_text(WHERE)
    tools = [{"kind": "plugin", "file": f"{tmp_path}/where.py", "pure": ["where"]}, {"kind": "python"}]
    kept, lost = add_tool_node(cluster, 3), add_tool_node(cluster, 3)
    turns = iter(range(10_000))

    async def scenario(call):
        async def nodes():
            calls = (call(0, "where", json.dumps({"turn": next(turns)})) for _ in range(20))
            return {result.text for result in await together(calls)}

        assert await nodes() == {kept.node_id, lost.node_id}
        # Each tool holds two cores for its sandbox, and one for the function.
        eventually(lambda: ray.available_resources()["CPU"] == 4, "the tools' cores to be taken", 30)
        lose(cluster, lost)
        assert await nodes() == {kept.node_id}
        new = add_tool_node(cluster, 3)
        for _ in range(120):
            if (found := await nodes()) != {kept.node_id}:
                break
            await asyncio.sleep(1)
        assert found == {kept.node_id, new.node_id}
        printed = await together(call(1, "python", '{"code": "print(6 * 7)"}') for _ in range(2))
        assert [each.text.strip() for each in printed] == ["42", "42"]

    with only_tools(model_folder, tools, "tools.workers=2", "sandbox.concurrency=2") as run:
        (tmp_path / "where.py").unlink()  # Another node would not have the file.
        run(scenario)


def test_a_tool_whose_node_is_taken_fails_the_run_and_says_what_it_asked_for(cluster, model_folder):
    add_tool_node(cluster, 2)
    taken = ray.util.placement_group([{"raypipe_tool": 2}])
    eventually(lambda: taken.wait(1) and "raypipe_tool" not in ray.available_resources(), "the node", 60)
    settings = "sandbox.concurrency=2", "cluster.placement_s=2"
    with (
        only_tools(model_folder, [{"kind": "python"}], *settings) as run,
        pytest.raises(RunError, match=r"could not be placed.*2 CPU and 1 raypipe_tool.*0 of 2 raypipe_tool"),
    ):
        run(lambda _: asyncio.sleep(200))
    ray.util.remove_placement_group(taken)


def test_a_node_that_lacks_a_tools_key_is_refused_before_any_call(
    cluster, model_folder, tmp_path, monkeypatch
):
    add_tool_node(cluster, 1)
    monkeypatch.setenv("SHOP_KEY", "known-to-the-driver-1")
    tools = [entry(tmp_path / "log", variables=["SHOP_KEY"])]
    with only_tools(model_folder, tools) as run, pytest.raises(InputError) as raised:
        run(lambda _: asyncio.sleep(200))
    message = str(explained_cause(raised.value))
    assert message.startswith("The tool cannot run on the node") and "The variable SHOP_KEY" in message


def test_a_code_run_trains_with_its_sandbox_on_another_node(cluster, model_folder, tmp_path):
    node = add_tool_node(cluster, 2)
    rows = [{"question": f"Add {n}.", "tests": [f"assert f(1) == {1 + n}"]} for n in range(4)]
    (tmp_path / "train.jsonl").write_bytes(to_json_lines(rows))
    settings = [f"model.name={model_folder}", "model.precision=fp32", "env.max_action_tokens=8"]
    settings += [f"data.train={tmp_path}/train.jsonl", "data.functions=null", "warm_start=null"]
    settings += [f"run.dir={tmp_path}/run", "run.steps=1", "flow.groups_per_step=2"]
    settings += ["tools.spread=true", "sandbox.concurrency=2", "data.validation_share=0"]
    summary = run_recipe(load_recipe("tgpr-functions", settings))

    assert (summary["status"], audit(tmp_path / "run")["trained"]) == ("finished", 2)
    actors = ray._private.state.actors().values()
    (sandbox,) = [each for each in actors if each["Name"] == f"{summary['ray_name']}/sandbox-0"]
    assert sandbox["Address"]["NodeID"] == node.node_id
