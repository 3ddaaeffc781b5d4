"""A deterministic run, on Ray, with today's code and with a release's own."""

import os
import subprocess
from pathlib import Path

import pytest

from raypipe.data.records import to_json_lines
from raypipe.store.stored import StoredRun
from tests.jobs.local_run import RAYPIPE
from tests.tiny_run import tiny_overrides

CHECKOUT = Path(__file__).parents[2]
CASES = {
    "search": [str(CHECKOUT / "raypipe/config/first_release/quickstart.yaml"), "loss.kl=0.01"],
    "code": ["tgpr-functions", "data={world: null, train: TRAIN, test: TEST, validation_share: 0}"],
}
PROBLEMS = [  # Short enough for the tiny model to learn, so that some repairs pass and some fail.
    {
        "question": f"Add {n}.",
        "tests": [f"assert f({x}) == {x + n % 4}" for x in (1, 5, 9)],
        "solution": f"f = lambda x: x + {n % 4}",
        "buggy": "f = lambda x: x + 9",
    }
    for n in range(24)
]


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_a_deterministic_run_ends_with_the_releases_weights_bit_for_bit(
    release, case, tmp_path, model_folder
):
    # Rounding differs between processors, so the release runs again here, and its weights are not pinned.
    source = subprocess.run(["git", "archive", release.folder.name], cwd=CHECKOUT, capture_output=True)
    if source.returncode:
        pytest.skip("needs the release's commit in git")
    subprocess.run(["tar", "x", "-C", tmp_path], input=source.stdout, check=True)
    if (env := tmp_path / "raypipe/envs/code.py").is_file():
        # ad4e4df ended a program at any three backticks, even in a docstring. That fault is no arithmetic.
        env.write_text(env.read_text().replace("else (_FENCE,)", 'else ("\\n" + _FENCE,)'))
    (train := tmp_path / "train.jsonl").write_bytes(to_json_lines(PROBLEMS[:20]))
    (test := tmp_path / "test.jsonl").write_bytes(to_json_lines(PROBLEMS[20:]))
    recipe, *settings = (each.replace("TRAIN", str(train)).replace("TEST", str(test)) for each in CASES[case])
    settings += ["run.deterministic=true", "flow.max_staleness=0", "run.steps=3", "eval.limit=2"]
    runs = {}
    for name, code in {"then": tmp_path, "now": CHECKOUT}.items():
        command = [*RAYPIPE, "train", recipe, *tiny_overrides(model_folder, tmp_path / name, *settings)]
        command.remove("data.world.search_share=1")  # It is the default, and a newer key.
        subprocess.run(command, cwd=code, env=os.environ | {"PYTHONPATH": str(code)}, check=True, timeout=400)
        runs[name] = StoredRun(str(tmp_path / name))
    (first, then), (_, now) = (
        [each.read("tensors-00000.safetensors") for each in run.checkpoints()] for run in runs.values()
    )
    assert now == then != first
    assert any(line.get("learner/grad_norm") for line in runs["now"].metrics().values())
    for later, earlier in zip(runs["now"].summary["eval"], runs["then"].summary["eval"], strict=True):
        # A later release may add metrics.
        assert later.pop("intervals").items() >= earlier.pop("intervals").items()
        assert later.items() >= earlier.items()
