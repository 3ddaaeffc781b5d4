"""Jobs on a cluster that was started by hand, and how it is told from one that has an autoscaler."""

import json
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from tests.jobs.autoscaled import RAY, Cluster
from tests.jobs.local_run import RAYPIPE
from tests.tiny_run import tiny_overrides
from tests.waiting import eventually, running

pytestmark = pytest.mark.slow

CAN_GROW = "from actors.runtime.cluster import users_cluster; print('can grow:', users_cluster().can_grow)"
ASK_FROM_A_WORKER = """
import ray
from actors.runtime.nodes import describe_cluster
ray.init()
print('can grow:', ray.get(ray.remote(describe_cluster).options(resources={'far': 1}).remote(False)).can_grow)
"""
# The GPUs are only numbers that Ray counts.
TWO_NODES = """
import sys, time
from ray.cluster_utils import Cluster
cluster, node = Cluster(), dict(num_cpus=2, num_gpus=2, object_store_memory=100_000_000)
cluster.add_node(gcs_server_port=int(sys.argv[1]), include_dashboard=False, **node)
cluster.add_node(resources={'far': 1}, **node)
print('Ray runtime started', flush=True)
time.sleep(900)
"""
STRATEGIES = """
import ray
ray.init()
print([(each['strategy'], len(each['bundles'])) for each in ray.util.placement_group_table().values()])
"""


@contextmanager
def started(cluster, command, **variables):
    """Start Ray with the command, and yield a function that runs another beside it."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as short:  # A socket's path must be short.
        environment = cluster.environment | variables
        environment |= {"RAY_TMPDIR": short, "MLFLOW_TRACKING_URI": f"sqlite:///{cluster.folder}/mlflow.db"}
        with running(command, log := cluster.folder / "ray.log", environment):
            eventually(lambda: "Ray runtime started" in log.read_text(), "Ray", 60)
            environment["RAY_ADDRESS"] = f"127.0.0.1:{cluster.port}"
            yield lambda *words: subprocess.run(
                words, env=environment, cwd=cluster.folder, capture_output=True, text=True, timeout=400
            )


@pytest.mark.parametrize(
    ("version_2", "option", "can_grow"),
    [
        ("1", "--disable-usage-stats", False),
        ("0", "--autoscaling-config=FILE", True),
        ("1", "--autoscaling-config=FILE", True),
        ("1", "--no-monitor", True),  # KubeRay starts the head so, and its autoscaler in another container.
    ],
)
def test_only_a_cluster_with_no_autoscaler_is_taken_for_fixed(tmp_path, version_2, option, can_grow):
    cluster, file = Cluster(tmp_path), tmp_path / "cluster.json"
    file.write_text(json.dumps(cluster._config()))
    head = [*RAY, "start", "--head", "--block", f"--port={cluster.port}", "--include-dashboard=false"]
    head += ["--object-store-memory=100000000", option.replace("FILE", str(file))]
    with started(cluster, head, RAY_enable_autoscaler_v2=version_2) as run:
        assert f"can grow: {can_grow}" in run(sys.executable, "-c", CAN_GROW).stdout


def test_a_fixed_cluster_refuses_what_can_never_fit_and_keeps_the_learner_on_one_node(tmp_path, model_folder):
    cluster = Cluster(tmp_path)
    del cluster.environment["RAY_OVERRIDE_NODE_ID_FOR_TESTING"]
    nodes = [sys.executable, "-c", TWO_NODES, str(cluster.port)]
    with started(cluster, nodes, RAY_enable_autoscaler_v2="0") as run:
        assert "can grow: False" in run(sys.executable, "-c", ASK_FROM_A_WORKER).stdout

        def job(command, folder, *settings):
            overrides = tiny_overrides(model_folder, tmp_path / folder, "model.device=cpu", *settings)
            return run(*RAYPIPE, command, "quickstart", *overrides)

        dense = f"retriever={{kind: dense, encoder: {model_folder}, gpus: 4}}"
        refused = job("train", "refused", dense)
        assert refused.returncode == 2, refused.stderr
        assert "can never be placed" in refused.stderr and "retriever.gpus = 4" in refused.stderr
        assert "the object store has 0.1 GB" in job("plan", "planned").stdout

        trained = job("train", "run", "learner.workers=2", "run.steps=1")
        assert trained.returncode == 0, trained.stderr
        assert "('STRICT_PACK', 2)" in run(sys.executable, "-c", STRATEGIES).stdout
