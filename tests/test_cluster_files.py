"""The files that describe a cluster, checked with no cloud and no Ray running."""

import json
import re
import shlex
import subprocess
from importlib.metadata import version
from pathlib import Path

import jsonschema
import kubernetes_validate
import pytest
import ray.autoscaler
import yaml
from ray._private.ray_constants import DEFAULT_OBJECT_STORE_MEMORY_PROPORTION
from ray.autoscaler._private.kuberay.autoscaling_config import _derive_autoscaling_config_from_ray_cr
from ray.autoscaler._private.util import merge_setup_commands, validate_config

from raypipe.config.loading import load_recipe

ROOT = Path(__file__).parent.parent
ROLES = ("learner", "generator", "retriever", "tool")
SHARED_ENV = {"RAYPIPE_HOME": "/mnt/shared/raypipe", "HF_HOME": "/mnt/shared/huggingface"}
METRICS = {
    "queue_groups": {"state"},
    "staleness": {"statistic"},
    "tokens_per_second": {"role"},
    "idle_share": {"role"},
    "generators": {"state"},
    "groups_lost": {"fate"},
    "step": set(),
    "activity": {"role", "doing"},
    "tool_latency_seconds_bucket": {"le"},
}
# No Python package ships KubeRay's schema. These are the fields that we use, spelt and typed as in its
# ray.io/v1 API; look a new one up there before adding it.
RAYJOB_FIELDS = {
    "apiVersion": str,
    "kind": str,
    "metadata": {"name": str},
    "spec": {
        "entrypoint": str,
        "shutdownAfterJobFinishes": bool,
        "ttlSecondsAfterFinished": int,
        "rayClusterSpec": {
            "rayVersion": str,
            "authOptions": {"mode": str},
            "enableInTreeAutoscaling": bool,
            "autoscalerOptions": {"version": str, "idleTimeoutSeconds": int},
            "headGroupSpec": {"rayStartParams": dict, "template": dict},
            "workerGroupSpecs": [
                {
                    "groupName": str,
                    "replicas": int,
                    "minReplicas": int,
                    "maxReplicas": int,
                    "rayStartParams": dict,
                    "template": dict,
                }
            ],
        },
    },
}


def read(name, misspell=None):
    text = (ROOT / name).read_text()
    return yaml.safe_load(text.replace(f"{misspell}:", f"{misspell}x:") if misspell else text)


def with_defaults(config):
    """Ray's `prepare_config`, which itself would need boto3."""
    defaults = Path(ray.autoscaler.__file__).parent / "aws" / "defaults.yaml"
    return merge_setup_commands(yaml.safe_load(defaults.read_text()) | config)


def groups(job):
    spec = job["spec"]["rayClusterSpec"]
    return [spec["headGroupSpec"], *spec["workerGroupSpecs"]]


def types_of(value, fields):
    if isinstance(fields, dict):
        return {key: types_of(item, fields.get(key)) for key, item in value.items()}
    if isinstance(fields, list):
        kinds = [types_of(item, fields[0]) for item in value]
        return [kind for kind in kinds if kind != fields[0]] or fields
    return type(value)


def check_rayjob(job):
    assert types_of(job, RAYJOB_FIELDS) == RAYJOB_FIELDS
    for group in groups(job):
        assert all(isinstance(value, str) for value in group["rayStartParams"].values())
        template = {"apiVersion": "v1", "kind": "PodTemplate", "template": group["template"]}
        kubernetes_validate.validate(template, "1.33", strict=True)


@pytest.fixture
def cluster():
    return read("cluster.yaml")


@pytest.fixture
def job():
    return read("rayjob.yaml")


def test_ray_accepts_the_cluster(cluster):
    validate_config(with_defaults(cluster))
    assert cluster["auth_mode"] == "token"


@pytest.mark.parametrize("key", ["idle_timeout_minutes", "min_workers"])
def test_ray_refuses_a_misspelt_key(key):
    with pytest.raises(jsonschema.ValidationError):
        validate_config(with_defaults(read("cluster.yaml", misspell=key)))


def test_the_shell_commands_parse(cluster):
    commands = [command for key in cluster if key.endswith("_commands") for command in cluster[key]]
    # Ray runs each command between parentheses.
    scripts = [f"({command})" for command in commands] + [(ROOT / "monitoring/start-servers.sh").read_text()]
    for script in scripts:
        parsed = subprocess.run(["bash", "-n"], input=script, text=True, capture_output=True)
        assert (parsed.returncode, parsed.stderr) == (0, ""), script


def test_setting_up_twice_gives_the_head_its_environment(cluster, tmp_path):
    def run(command):
        env = {"HOME": str(tmp_path), "PATH": "/usr/bin:/bin"}
        return subprocess.check_output(["bash", "-c", f"source ~/.bashrc; ({command})"], env=env, text=True)

    (tmp_path / ".bashrc").touch()
    for command in with_defaults(cluster)["head_setup_commands"] * 2:
        if ".raypipe-env" in command:
            run(command)
    env = dict(line.split("=", 1) for line in run("env").splitlines())
    assert env.items() >= SHARED_ENV.items()
    assert env["PATH"] == f"{tmp_path}/raypipe/.venv/bin:/usr/bin:/bin"
    host, port = env["MLFLOW_TRACKING_URI"].removeprefix("http://").split(":")
    assert f"--host {host} --port {port}" in (ROOT / "monitoring/start-servers.sh").read_text()


def test_workers_scale_from_zero_and_only_generators_are_spot(cluster):
    nodes = cluster["available_node_types"]
    assert {nodes[role]["min_workers"] for role in ROLES} == {0}
    assert sum(nodes[role]["max_workers"] for role in ROLES) <= cluster["max_workers"]
    assert [name for name in nodes if "InstanceMarketOptions" in nodes[name]["node_config"]] == ["generator"]
    offered = {name: [key for key in nodes[name]["resources"] if "raypipe" in key] for name in nodes}
    assert offered == {"head": ["raypipe_roles"]} | {role: [f"raypipe_{role}"] for role in ROLES}


def test_the_head_holds_four_versions_of_a_14b_model(cluster, job):
    head = groups(job)[0]
    size = int(head["rayStartParams"]["object-store-memory"])
    assert size > 4 * 2 * 14.8e9 + load_recipe("tree-grpo/qwen2.5-14b-multi-hop").flow.max_queue_bytes
    assert f"--object-store-memory={size} " in " ".join(cluster["head_start_ray_commands"])
    (shm,) = [volume["emptyDir"] for volume in head["template"]["spec"]["volumes"] if volume["name"] == "shm"]
    assert int(shm["sizeLimit"].removesuffix("Gi")) * 2**30 > size


def test_a_generator_pod_stages_a_14b_model_beside_the_object_store(job):
    (pod,) = [group["template"]["spec"] for group in groups(job) if group.get("groupName") == "generator"]
    memory = int(pod["containers"][0]["resources"]["limits"]["memory"].removesuffix("Gi")) * 2**30
    assert DEFAULT_OBJECT_STORE_MEMORY_PROPORTION * memory + 2 * 14.8e9 < memory


def test_the_rayjob_is_valid(job):
    check_rayjob(job)
    assert job["spec"]["rayClusterSpec"]["rayVersion"] == version("ray")


@pytest.mark.parametrize("key", ["entrypoint", "idleTimeoutSeconds", "maxReplicas", "mountPath", "optional"])
def test_a_misspelt_key_fails_the_rayjob(key):
    with pytest.raises((AssertionError, jsonschema.ValidationError)):
        check_rayjob(read("rayjob.yaml", misspell=key))


def test_rays_autoscaler_reads_the_same_roles_from_both_files(cluster, job):
    def offer(node):
        resources = {key: count for key, count in node["resources"].items() if key not in ("CPU", "memory")}
        return resources, node.get("min_workers", 0), node.get("max_workers", 0)

    resource = {
        "metadata": {"name": "raypipe", "namespace": "default"},
        "spec": job["spec"]["rayClusterSpec"],
    }
    derived = _derive_autoscaling_config_from_ray_cr(resource)
    pods, nodes = derived["available_node_types"], cluster["available_node_types"]
    pods["head"] = pods.pop(derived["head_node_type"])
    assert {name: offer(pods[name]) for name in pods} == {name: offer(nodes[name]) for name in nodes}


def test_every_pod_has_the_shared_storage(job):
    for group in groups(job):
        (container,) = group["template"]["spec"]["containers"]
        env = {variable["name"]: variable.get("value") for variable in container["env"]}
        assert env.items() >= SHARED_ENV.items()
        assert ("MLFLOW_TRACKING_URI" in env) == ("groupName" not in group)
        assert {mount["mountPath"] for mount in container["volumeMounts"]} == {"/mnt/shared", "/dev/shm"}


def test_the_rayjob_trains_a_shipped_recipe_on_the_shared_storage(job):
    _, _, module, name, *overrides = shlex.split(job["spec"]["entrypoint"])
    assert module == "jobs.train"
    assert load_recipe(name, overrides).run.dir.startswith("/mnt/shared/")


def test_the_servers_mount_the_files_that_are_there():
    script = (ROOT / "monitoring/start-servers.sh").read_text()
    mounted = set(re.findall(r"\$here/([\w.-]+)", script))
    assert mounted == {path.name for path in (ROOT / "monitoring").iterdir()} - {"start-servers.sh"}
    assert all(read(f"monitoring/{name}") for name in mounted)


def test_prometheus_is_given_the_clusters_token():
    (scrape,) = read("monitoring/prometheus.yaml")["scrape_configs"]
    mount = f"$HOME/.ray/auth_token:{scrape['authorization']['credentials_file']}:ro"
    assert mount in (ROOT / "monitoring/start-servers.sh").read_text()


def test_the_dashboard_shows_every_metric_by_run():
    panels = json.loads((ROOT / "monitoring/grafana-dashboard.json").read_text())["panels"]
    shown = {}
    for query in (target["expr"] for panel in panels for target in panel["targets"]):
        labels, metric = re.search(r'by \((.*?)\).*ray_raypipe_(\w+)\{run=~"\$run"\}', query).groups()
        shown[metric] = set(labels.split(", "))
    assert shown == {metric: labels | {"run"} for metric, labels in METRICS.items()}
