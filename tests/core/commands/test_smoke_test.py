"""`sft doctor --train`."""

import json
from contextlib import nullcontext
from importlib import import_module

import pytest
import torch
from transformers import AutoModelForCausalLM

from sft_core.commands import random_model, smoke_test
from sft_core.commands.smoke_test import RandomModelJob, StepTiming, TrainingResult
from sft_core.host.workers import run_workers
from sft_core.memory import memory_profile
from tests.support.commands import User, invoke
from tests.support.engines import engines_in_process
from tests.support.models import tiny_gemma3, tiny_model
from tests.support.trainings import SOME_STATS

STAGES = ["fit", "training", "memory", "resume", "fast path", "scoring", "generation"]
FUNCTIONS = {"meta_model": "profile_model", "random_model": "write"}


@pytest.fixture
def doctor(tmp_path, monkeypatch):
    """The command, with only the trainings in processes of their own."""

    def in_process(workers, *_):
        module = workers[0].arguments[1]
        result = getattr(import_module(module), FUNCTIONS[module.rpartition(".")[2]])(
            workers[0].job
        )
        return [result if isinstance(result, dict) else result.model_dump(mode="json")]

    for module in (memory_profile, smoke_test):
        monkeypatch.setattr(
            module, "run_workers", run_workers if torch.cuda.is_available() else in_process
        )
    monkeypatch.setattr(smoke_test, "examine", lambda home: ())
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "home"))

    def call(*arguments):
        command = ["doctor", "--train", "--json", *arguments]
        result = invoke(*command)
        return result.exit_code, json.loads(result.stdout)

    with nullcontext() if torch.cuda.is_available() else engines_in_process():
        yield call


def test_a_host_is_proved_through_the_real_launcher_and_nothing_is_left(doctor, tmp_path):
    status, found = doctor("--set", "data.max_length=300")
    figures = found["figures"]
    training = figures["training"]["figures"]

    assert status == 0, found["checks"]
    assert [(each["name"], each["status"]) for each in found["checks"]] == [
        (s, "ok") for s in STAGES
    ]
    assert (training["path"], figures["plain"]["figures"]["path"]) == ("tree", "plain")
    assert training["sharing_ratio"] > 1.1 and figures["resume"]["figures"]["resumed_from"] == 4
    assert figures["tokens_per_second"] > 0 and training["measured_memory_bytes"] > 0
    assert training["estimated_memory_bytes"] >= 0.95 * figures["forecast"]["bytes"]
    assert found["versions"]["torch"] == torch.__version__ and "data" not in found["settings"]
    assert {each.parent.name for each in tmp_path.glob("home/*/*")} == {"locks"}


def test_a_recipe_that_cannot_train_fails_the_check_and_says_why(doctor):
    status, found = doctor("--set", "lora.modules=dense")
    [check] = found["checks"]

    assert (status, check["name"], check["status"]) == (1, "fit", "failed")
    assert "the model has none of dense" in check["found"]


@pytest.mark.parametrize("architecture", ["gpt_neox", "gpt2", "falcon", "qwen3_moe", "gemma3"])
def test_the_random_model_has_every_weight_of_its_architecture(tmp_path, monkeypatch, architecture):
    monkeypatch.setattr(random_model, "_SHARD_BYTES", 20_000)
    monkeypatch.setattr(random_model, "_POOL", 1009)
    model = tiny_gemma3() if architecture == "gemma3" else tiny_model(architecture)
    model.config.save_pretrained(tmp_path)
    folders = {"weights": tmp_path / "out", "tokenizer": tmp_path / "words"}
    folders["files"] = [tmp_path / "config.json"]
    random_model.write(RandomModelJob(dtype="float32", trust_remote_code=False, **folders))
    loaded, told = AutoModelForCausalLM.from_pretrained(tmp_path / "out", output_loading_info=True)
    logits = loaded(input_ids=torch.arange(1, 20)[None]).logits

    assert not any(told.values()) and len(list(tmp_path.glob("out/*.safetensors"))) > 1
    assert 0.1 < logits.std() < 10


def trained(*pairs, **figures):
    steps = (StepTiming(loss=loss, grad_norm=norm, tokens=1, seconds=1) for loss, norm in pairs)
    stats = SOME_STATS.but(dtype="bfloat16", resumed_from=4).but(**figures)
    return TrainingResult(figures=stats, steps=tuple(steps))


@pytest.mark.parametrize(
    ("other", "status"),
    [((9.1, 2.02), "ok"), ((9, 2.4), "failed"), ((8, 2), "failed"), ((9, float("nan")), "failed")],
)
def test_a_difference_past_rounding_fails(other, status):
    first, second = trained((9, 3), (9, 2)), trained((9, 3), other)

    assert smoke_test.check_fast_path(first, second).status == status
    assert smoke_test.check_resume(first, second, 4, same_bytes=False).status == status


def test_with_tf32_float32_may_differ_as_float16_does():
    first, near, far = (trained((9, norm), dtype="float32") for norm in (2, 2.01, 2.1))
    cases = (near, False), (near, True), (far, True)
    statuses = [smoke_test.check_fast_path(first, *case).status for case in cases]

    assert statuses == ["failed", "ok", "failed"]


def test_a_training_that_started_again_is_no_resumption():
    whole, again = trained((9, 3)), trained((9, 3), resumed_from=None)

    assert smoke_test.check_resume(whole, again, 4, True).status == "failed"


@pytest.mark.parametrize(("measured", "status"), [(19e9, "ok"), (23e9, "warning")])
def test_a_gpu_that_takes_more_than_was_estimated_gets_a_warning(measured, status):
    figures = {"measured_memory_bytes": measured, "estimated_memory_bytes": 20e9}

    assert smoke_test.check_memory(trained(**figures), is_gpu=True).status == status


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recipe", "architecture", "fast_path"),
    [("chat", "falcon", "ok"), ("chat", "lfm2", "warning"), ("prefer", "llama", "ok")],
)
def test_the_command_tries_a_recipe_on_two_ranks_at_zero_3(
    tmp_path, recipe, architecture, fast_path
):
    tiny_model(architecture, vocab_size=512).config.save_pretrained(tmp_path / "model")
    layout = ("--set", "train.processes=2", "--set", "train.zero_stage=3")
    found = User(tmp_path).json("doctor", "--train", recipe, "--model", "./model", *layout)
    checks = {each["name"]: each["status"] for each in found["checks"]}

    assert [checks[name] for name in STAGES] == ["ok"] * 4 + [fast_path] + ["ok"] * 2
    assert found["figures"]["training"]["figures"]["processes"] == 2
