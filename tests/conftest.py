import json
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path

import pytest
from hypothesis import settings

from actors.runtime.cluster import prepare_environment

prepare_environment()
settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_home(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RAYPIPE_HOME", str(tmp_path_factory.mktemp("home")))
        patch.delenv("MLFLOW_TRACKING_URI", raising=False)
        yield


@pytest.fixture(scope="session")
def real_data():
    if not os.environ.get("RAYPIPE_TEST_DATA"):
        pytest.skip("RAYPIPE_TEST_DATA does not name a folder of public datasets")
    return Path(os.environ["RAYPIPE_TEST_DATA"]).absolute()


@pytest.fixture(scope="session")
def vectors(real_data):
    """Values computed with the Tree-GRPO authors' functions, kept beside the datasets."""
    return json.loads((real_data.parent / "vectors" / "tree-grpo.json").read_text())


@pytest.fixture(scope="session")
def bapo_vectors(real_data):
    """The same, for BAPO."""
    return json.loads((real_data.parent / "vectors" / "bapo.json").read_text())


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    from tests.tiny_folder import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("model"))


@pytest.fixture(scope="session")
def tokenizer(model_folder):
    from raypipe.models.tokenizer import Tokenizer

    return Tokenizer(model_folder)


@pytest.fixture(scope="session")
def one_rank():
    import torch.distributed as dist

    if not dist.is_initialized():  # A job in this process leaves its group behind.
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)


@pytest.fixture(autouse=True)
def enough_memory(monkeypatch):
    """Keeps a test's warnings from depending on the memory that this machine has free."""
    monkeypatch.setattr("raypipe.commands.host_memory.available_memory", lambda: float("inf"))


@pytest.fixture
def no_ray(monkeypatch):
    """Makes `train` and `eval` run their whole job in this process."""
    from actors.driver import run

    def in_process(*arguments):
        # A job sends descriptor 1 to its log, and CliRunner's standard output is no descriptor.
        with redirect_stdout(sys.stderr):
            return run._in_process(*arguments)

    monkeypatch.setattr(run, "_on_ray", in_process)
