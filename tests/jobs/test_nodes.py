"""A job on Ray nodes that share no network stack and no disk, but for the run's storage."""

import json
import secrets
import sys
from pathlib import Path

import pytest

from tests.audit import audit, lines
from tests.jobs.autoscaled import RAY
from tests.jobs.faults import plant
from tests.jobs.local_run import RAYPIPE
from tests.jobs.machines import Network, skip_without_namespaces
from tests.processes import processes_of
from tests.tiny_run import tiny_overrides
from tests.waiting import eventually

CHECKOUT = Path(__file__).parents[2]
pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

# No node has room for two ranks, or for two generators.
NODES = {
    "head": {"raypipe_roles": 1, "raypipe_learner": 1},
    "learner": {"raypipe_learner": 1, "raypipe_retriever": 1},
    "cut": {"raypipe_generator": 1},
    "killed": {"raypipe_generator": 1},
}
STEPS, GROUPS = 8, 4
SETTINGS = [
    *(f"run.steps={STEPS}", f"flow.groups_per_step={GROUPS}", "run.checkpoint_every=4", "eval.limit=4"),
    *("learner.workers=2", "learner.zero=3", "generator.workers=2", f"generator.max_groups={GROUPS // 2}"),
    *("warm_start=null", "loss.entropy=0.1", "env.max_action_tokens=4", "cluster.silence_s=15"),
]
# While the file `hold-V` exists, groups wait at version V, so each fault finds its generator with leases.
HOLDING = """
import asyncio, pathlib, socket, ray
grow, folder = module.RandomBranches.grow, pathlib.Path({folder!r})
async def held(self, agent, problem, seed):
    await agent.env.search("baker")  # A random model never would.
    name = ray.get_runtime_context().get_actor_name().rpartition("/")[2]
    for version in range(agent.engine.version + 1):
        while (folder / f"hold-{{version}}").exists():
            (folder / f"held-{{version}} {{socket.gethostname()}} {{name}}").touch()
            await asyncio.sleep(0.2)
    return await grow(self, agent, problem, seed)
module.RandomBranches.grow = held
"""


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "storage").mkdir()
    return tmp_path / "storage"


@pytest.fixture
def nodes(tmp_path, storage, model_folder):
    """A head and three workers, by name."""
    skip_without_namespaces()
    plant(storage, {"raypipe.expansion.random_branches": HOLDING.format(folder=str(storage))})
    environment = {
        "PYTHONPATH": f"{storage}:{CHECKOUT}",
        "OMP_NUM_THREADS": "1",
        "RAY_ADDRESS": "192.0.2.1:6379",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(16),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_enable_worker_prestart": "0",
        # By default Ray ends a node after a cut of half a minute, and its generator could not come back.
        "RAY_health_check_failure_threshold": "100",
        "MLFLOW_TRACKING_URI": f"sqlite:///{storage}/mlflow.db",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        # Ray would ask cloud metadata addresses where it runs.
        "http_proxy": "http://127.0.0.1:9",
        "no_proxy": "127.0.0.1,localhost,192.0.2.0/24",
    }
    read_only = [CHECKOUT, Path(sys.prefix), Path(model_folder)]
    with Network(tmp_path, storage, read_only, environment) as network:
        machines = {name: network.add(name) for name in NODES}

        def start_ray(name, *options):
            command = [*RAY, "start", "--block", "--num-cpus=2", "--num-gpus=0", *options]
            command += [f"--node-ip-address={machines[name].address}", "--object-store-memory=100000000"]
            machines[name].start(
                [*command, f"--resources={json.dumps(NODES[name])}"], tmp_path / f"{name}.log"
            )

        start_ray("head", "--head", "--include-dashboard=false")
        for name in list(NODES)[1:]:
            start_ray(name, f"--address={environment['RAY_ADDRESS']}")
        for name in NODES:
            log = tmp_path / f"{name}.log"
            eventually(lambda log=log: "Ray runtime started" in log.read_text(), f"Ray on {name}", 120)
        yield machines


def test_a_run_with_ranks_on_two_nodes_outlives_a_cut_link_and_a_killed_node(
    nodes, storage, model_folder, tmp_path
):
    run, log = storage / "run", tmp_path / "train.log"
    for version in (1, 4):
        (storage / f"hold-{version}").touch()
    overrides = tiny_overrides(model_folder, run, *SETTINGS)
    driver = nodes["head"].start([*RAYPIPE, "train", "quickstart", *overrides], log)

    def wait_for(probe, what):
        def probe_while_alive():
            assert driver.poll() is None, log.read_text()
            return probe()

        return eventually(probe_while_alive, what)

    def holder(version, node, generator="*"):
        """Wait until a generator on the node holds groups at that version, and return its name."""
        pattern = f"held-{version} {node} {generator}"
        return wait_for(lambda: next(storage.glob(pattern), None), pattern).name.split()[-1]

    def wait_until_lost(generator):
        wait_for(lambda: f"{generator} was silent" in log.read_text(), f"the loss of {generator}")

    cut_off, killed = holder(1, "cut"), holder(1, "killed")
    ranks = processes_of("worker")
    assert [name for name, node in nodes.items() for rank in ranks if node.runs(rank)] == ["head", "learner"]

    # The generator that is cut off lives on, and finishes groups that are then given to the other.
    nodes["cut"].disconnect()
    (storage / "hold-1").unlink()
    wait_until_lost(cut_off)
    holder(4, "killed")
    nodes["cut"].reconnect()
    holder(4, "cut", "generator-2")

    # Only the node that came back is left to sample the last steps.
    nodes["killed"].kill()
    wait_until_lost(killed)
    (storage / "hold-4").unlink()
    assert driver.wait(400) == 0, log.read_text()

    assert audit(run) == {"trained": STEPS * GROUPS, "dropped": 0, "open": 0}
    assert json.loads((run / "summary.json").read_text())["rollbacks"] == []
    assert lines(run / "metrics.jsonl")[-1]["flow/reissued"] >= 2
