"""A private Ray whose workers are forked."""

import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
import json, os, resource, sys, psutil
from actors.runtime.cluster import connect, prepare_environment

resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
prepare_environment()
import ray

@ray.remote(num_cpus=0)
class Probe:
    def look(self):
        import numpy.random
        like = [os.nice(0), resource.getrlimit(resource.RLIMIT_NOFILE), os.environ.get("http_proxy")]
        like += [open("/proc/self/oom_score_adj").read(), ray.get_runtime_context().get_job_id()]
        drawn = numpy.random.random()
        return {"forked": "colorsys" in sys.modules, "parent": os.getppid(), "like": like, "drawn": drawn}

def look(**options):
    actors.append(Probe.options(**options).remote())
    return ray.get(actors[-1].look.remote(), timeout=200)

actors = []
with connect(preloaded=["colorsys", "numpy.random"]):
    seen = [look(), look(), look(runtime_env={"env_vars": {"MINE": "1"}})]
    psutil.Process(seen[0]["parent"]).kill()
    while seen[-1]["forked"] or len(seen) < 4:  # Ray may have a forked worker waiting.
        seen.append(look())
    seen.append(ray.get(actors[0].look.remote(), timeout=200))
open(sys.argv[1], "w").write(json.dumps(seen))
"""


@pytest.mark.launch
def test_a_forked_worker_is_like_rays_own_and_the_server_may_die(tmp_path):
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    subprocess.run(
        [sys.executable, "-c", SCRIPT, tmp_path / "seen"], env=environment, check=True, timeout=400
    )
    first, second, special, *_, after_the_kill, survivor = json.loads((tmp_path / "seen").read_text())
    assert [each["forked"] for each in (first, second, survivor)] == [True] * 3
    assert not special["forked"] and not after_the_kill["forked"]
    assert first["like"] == after_the_kill["like"] and first["drawn"] != second["drawn"]
