import json
from pathlib import Path

import pytest
from typer.testing import CliRunner

from jobs.cli import app
from tests.families import save_family
from tests.jobs.autoscaled import free_port
from tests.tiny import tiny_model


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *arguments, "--json"])
    answer = json.loads(result.stdout)
    return result, answer, {role["role"]: role for role in answer["roles"]}


def test_a_plan_checks_everything_and_leaves_nothing_behind(tmp_path, monkeypatch, model_folder):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RAYPIPE_HOME", str(tmp_path / "home"))
    result, answer, roles = plan("quickstart", f"model.name={model_folder}", "generator.max_workers=3")
    assert (result.exit_code, answer["ok"], list(tmp_path.iterdir())) == (0, True, [])
    assert f"{tiny_model().num_parameters():,} parameters" in answer["checks"]["model"]["detail"]
    assert (roles["generator"]["workers"], roles["generator"]["max_workers"]) == (1, 3)


@pytest.mark.parametrize(
    ("family", "engine", "ending"),
    [
        ("Gemma 3", "torch", "packs paths into trees; the torch engine shares prefixes in its cache"),
        (
            "LFM2",
            "torch",
            "padded batches of paths; the torch engine uses transformers' own cache, in batches",
        ),
        ("gpt-oss", "vllm", "the learner packs paths into trees"),
    ],
)
def test_a_plan_says_how_the_model_will_be_run(tmp_path, tokenizer, family, engine, ending):
    folder = save_family(family, tmp_path, tokenizer)
    _, answer, _ = plan("quickstart", f"model.name={folder}", f"generator.engine={engine}")
    assert answer["checks"]["model"]["detail"].endswith(ending)


def test_every_failed_check_is_named_and_the_roles_are_still_given(tmp_path, model_folder):
    (tmp_path / "file").touch()
    uri = f"http://me:hunter2@127.0.0.1:{free_port()}"
    settings = [f"model.name={model_folder}", f"run.dir={tmp_path}/file/run", f"tracking.uri={uri}"]
    result, answer, roles = plan("quickstart", *settings, "data.test=nowhere.jsonl")
    assert result.exit_code == 2
    assert [name for name, check in answer["checks"].items() if not check["ok"]] == [
        "data",
        "storage",
        "mlflow",
    ]
    assert "nowhere.jsonl does not exist" in result.stderr
    assert "hunter2" not in result.output
    assert (roles["learner"]["workers"], roles["retriever"]["memory_gb"]) == (1, None)


@pytest.mark.parametrize(
    ("settings", "bytes_a_parameter"),
    [
        (["learner.zero=1"], 2 + 6 + 12 / 8),
        (["learner.zero=2"], 2 + 16 / 8),
        (["learner.zero=3"], 18 / 8),
        (["learner.zero=3", "learner.offload=optimizer"], 6 / 8),
        (["model.lora.rank=1"], 2),
    ],
)
def test_a_large_learners_memory_follows_its_sharding_with_no_weights_at_hand(
    tmp_path, settings, bytes_a_parameter
):
    shape = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    heads = {"num_attention_heads": 28, "num_key_value_heads": 4, "tie_word_embeddings": False}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen2"} | shape | heads))
    (tmp_path / "model.safetensors").touch()
    common = [f"model.name={tmp_path}", "model.device=cuda", "learner.workers=8", "learner.recompute=true"]
    _, answer, roles = plan("quickstart", *common, "learner.micro_batch_tokens=384", *settings)
    assert "7,615,616,512" in answer["checks"]["model"]["detail"] or "lora" in settings[0]  # Qwen2.5-7B
    assert roles["learner"]["gpus"] == 1
    gathered = 2 * 2 * 0.545 if "learner.zero=3" in settings else 0  # the embeddings, and their gradient
    assert 0 < roles["learner"]["gpu_memory_gb"] - 7.616 * bytes_a_parameter - gathered < 1.5


def test_a_reward_model_with_no_weights_fails_its_check_and_the_plan_is_still_given(tmp_path, model_folder):
    (tmp_path / "reward_model.json").write_text('{"format": 1, "pearson": 0.9}')
    reward = f"reward={{kind: learned, model: {tmp_path}}}"
    result, answer, roles = plan("tgpr-functions", f"model.name={model_folder}", reward)
    assert (result.exit_code, answer["checks"]["reward"]["ok"], roles["reward model"]["memory_gb"]) == (
        2,
        False,
        None,
    )


def plan_with_config(folder, tokenizer, family, changes):
    path = Path(save_family(family, folder, tokenizer), "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return plan("quickstart", f"model.name={folder}", "generator.engine=torch")[1]["checks"]["model"]


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Qwen3-MoE", {"output_router_logits": True}),
        ("Llama", {"sliding_window": 4096, "attn_implementation": "flash_attention_2"}),
    ],
)
def test_a_setting_that_changes_no_logit_costs_no_sharing(tmp_path, tokenizer, family, changes):
    detail = plan_with_config(tmp_path, tokenizer, family, changes)["detail"]
    assert detail.endswith("packs paths into trees; the torch engine shares prefixes in its cache")


def test_a_config_that_builds_no_model_fails_its_check(tmp_path, tokenizer):
    check = plan_with_config(tmp_path, tokenizer, "Llama", {"hidden_act": "unheard_of"})
    assert (check["ok"], "KeyError: 'unheard_of'" in check["detail"]) == (False, True)


def test_a_generator_that_merges_an_adapter_holds_the_base_model_on_its_host(tmp_path):
    shape = {"num_hidden_layers": 48, "head_dim": 128, "intermediate_size": 6144}  # Qwen3-30B-A3B
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_moe"} | shape))
    (tmp_path / "model.safetensors").touch()
    settings = [f"model.name={tmp_path}", "model.device=cuda", "generator.engine=vllm", "model.lora.rank=4"]
    # 30.5 billion parameters in bf16, twice: the base model, and the merged update that is being staged.
    assert 0 < plan("quickstart", *settings)[2]["generator"]["memory_gb"] - 2 * 2 * 30.5 < 3
