"""A real S3-compatible server, on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager

import httpx
import pytest

from tests.waiting import eventually, free_port, is_listening

SECRET = "hunter2hunter2"


@contextmanager
def s3_folder(scratch):
    """Yields the URI of an empty folder."""
    if not shutil.which("minio"):
        pytest.skip("needs minio")
    port, settings = (
        free_port(),
        {"ROOT_USER": "tester", "ROOT_PASSWORD": SECRET, "BROWSER": "off", "UPDATE": "off"},
    )
    (scratch / "s3/bucket").mkdir(parents=True)
    command = [
        "minio",
        "server",
        "--quiet",
        f"--address=127.0.0.1:{port}",
        f"--certs-dir={scratch}/certs",
        scratch / "s3",
    ]
    environment = (
        os.environ | {f"MINIO_{name}": value for name, value in settings.items()} | {"MINIO_CI_CD": "1"}
    )
    with subprocess.Popen(command, env=environment, stdout=subprocess.DEVNULL) as server:
        try:
            health = f"http://127.0.0.1:{port}/minio/health/cluster"
            eventually(lambda: is_listening(port) and httpx.get(health).is_success, "MinIO", 60)
            yield f"s3://tester:{SECRET}@bucket/run?scheme=http&endpoint_override=127.0.0.1:{port}&region=us-east-1"
        finally:
            server.kill()
