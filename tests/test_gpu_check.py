"""`make gpu-check`, and the TRL that it measures sft against."""

import json
import os
import site
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import torch
from transformers.models.qwen2 import modeling_qwen2

from benchmarks import gpu_check, gpu_parts, trl_baseline
from benchmarks.trl_baseline import FLASH, TrlJob, Variant
from sft_core.config.settings import LoraSettings
from sft_core.host.hardware import gpus
from tests.support.commands import wait_for
from tests.support.cuda import reference_flash_kernels
from tests.support.interpreter import interpreted_liger
from tests.support.pipeline import ROOT

LACKING = (
    "prefect",
    "bitsandbytes",
    "flash_attn",
    "sft",
    "__editable__",
    "text",
    "pint",
    "fastapi",
)
PASSES = "open('found.json', 'w').write('{\"passed\": true}')"
HANGS = """
import json, os, subprocess, time
while not os.path.exists(os.environ["REPORT"]): time.sleep(0.01)
child = subprocess.Popen(["sleep", "600"])
json.dump({"child": child.pid, "report": json.load(open(os.environ["REPORT"]))}, open("new", "w"))
os.rename("new", "found.json")
child.wait()
"""


@pytest.fixture(scope="module")
def bare(tmp_path_factory):
    """The folder of a Python that has our libraries, but for those, and has no sft installed."""
    venv.create(folder := tmp_path_factory.mktemp("bare"), symlinks=True)
    [packages] = folder.glob("lib/*/site-packages")
    for each in Path(site.getsitepackages()[0]).iterdir():
        if not each.name.lower().startswith(LACKING):
            (packages / each.name).symlink_to(each)
    return folder / "bin"


@pytest.fixture
def environment(tmp_path):
    own = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return own | {"SFT_HOME": str(tmp_path / "home"), "PYTHONPATH": str(ROOT)}


def checked(tmp_path, environment, **parts):
    """The exit status and the report, with each part given as its limit and its code."""
    listed = ", ".join(f"c.Part({n!r}, {s}, ('-c', {code!r}))" for n, (s, code) in parts.items())
    program = f"from benchmarks import gpu_check as c; c.PARTS = [{listed}]; c.typer.run(c.main)"
    file = tmp_path / "out/report.json"
    environment = environment | {"REPORT": str(file)}
    status = subprocess.run([sys.executable, "-c", program, file], env=environment).returncode
    return status, json.loads(file.read_bytes())


def test_the_limits_of_the_parts_end_the_check_within_nine_minutes():
    assert sum(part.seconds for part in gpu_check.PARTS) <= 9 * 60 - 15
    assert [part.name for part in gpu_check.PARTS] == list(gpu_parts._PARTS)


def test_a_part_that_hangs_or_fails_is_reported_and_the_rest_still_run(tmp_path, environment):
    parts = {"hangs": (4, HANGS), "fails": (60, "1 / 0"), "passes": (60, PASSES)}
    status, report = checked(tmp_path, environment, **parts)
    hangs, fails, _ = entries = report["parts"].values()
    meanwhile = hangs["found"]["report"]["parts"].values()

    assert (status, report["passed"]) == (1, False)
    assert [each["status"] for each in entries] == ["timed out", "failed", "passed"]
    assert [each["status"] for each in meanwhile] == ["running", "waiting", "waiting"]
    assert "ZeroDivisionError" in fails["logs"]["part.log"]
    assert wait_for(lambda: not is_alive(hangs["found"]["child"]), seconds=30)


def is_alive(process):
    return psutil.pid_exists(process) and psutil.Process(process).status() != psutil.STATUS_ZOMBIE


def test_a_part_that_prints_its_environment_puts_no_secret_in_the_report(tmp_path, environment):
    secrets = {
        "HF_TOKEN": "hf_hush",
        "SFT_WEBHOOK_URL": "https://hooks.example/hush",
        "WANDB_API_KEY": "hush",
        "HTTPS_PROXY": "http://me:hush@proxy.example",
    }
    prints = (60, "import os; print(dict(os.environ))")
    _, report = checked(tmp_path, environment | secrets | {"NCCL_DEBUG": "WARN"}, prints=prints)

    assert "NCCL_DEBUG" in json.dumps(report) and "hush" not in json.dumps(report)


def test_the_check_and_a_trainings_record_need_none_of_what_a_bare_host_lacks(
    bare, tmp_path, environment
):
    program = """
import benchmarks.gpu_parts, deployments.terminal, sft, tests.conftest
from sft_core.config.recipe import Request, resolve
from sft_core.model.spec import runtime_for
from sft_core.store import Home
from sft_core.training.launcher import environment_of
print(*environment_of(runtime_for(Home.default(), resolve(Request(recipe="chat")).recipe)))
"""
    said = subprocess.check_output([bare / "python", "-c", program], env=environment, text=True)

    assert "torch" in said.split() and "bitsandbytes" not in said.split()


@pytest.mark.slow
def test_make_gpu_check_runs_to_its_end_without_prefect_and_bitsandbytes(
    bare, tmp_path, environment
):
    del environment["PYTHONPATH"]
    command = ["make", "gpu-check", f"BIN={bare}"]
    done = subprocess.run(command, cwd=ROOT, env=environment | {"OUT": str(tmp_path)})
    report = json.loads((tmp_path / "gpu-check.json").read_bytes())
    found = {name: part["found"] for name, part in report["parts"].items()}

    assert (done.returncode, report["passed"]) == (0, True), report
    assert subprocess.run([bare / "python", "-c", "import prefect"]).returncode
    assert "bitsandbytes" not in found["host"]["versions"]
    assert found["doctor"]["figures"]["resume"]["figures"]["resumed_from"] == 4
    assert found["graded"]["sft"]["figures"]["sharing_ratio"] > 1.5
    assert found["long"]["sft"]["figures"]["sharing_ratio"] < 1.15
    for name in ("graded", "long"):
        assert len(found[name]["trl"]["tried"][0]["by_step"]) == len(found[name]["sft"]["by_step"])


@pytest.mark.skipif(bool(gpus()), reason="interprets on a CPU")
@pytest.mark.filterwarnings(
    "ignore::FutureWarning"
)  # TRL will replace Liger with the Hub's kernels.
def test_trl_with_liger_and_without_padding_trains_as_it_does_with_neither(
    model_folder, tmp_path, monkeypatch
):
    pytest.importorskip("liger_kernel")
    for name in ("apply_rotary_pos_emb", "Qwen2RMSNorm", "Qwen2MLP"):  # Liger replaces them.
        monkeypatch.setattr(modeling_qwen2, name, getattr(modeling_qwen2, name))
    monkeypatch.setattr(gpu_parts, "_STEPS", 2)
    monkeypatch.setattr(gpu_parts, "_VERDICT", 2)
    monkeypatch.setenv("USE_HUB_KERNELS", "1")
    monkeypatch.chdir(tmp_path)
    gpu_parts._write_rows(tmp_path / "rows", gpu_parts.Workload(2, 2, (4, 8), 2, ()))
    model = model_folder(architecture="qwen2")
    lora = LoraSettings(rank=4, dropout=0, modules=("q_proj", "k_proj", "up_proj"))

    def losses(batching, liger):
        torch.manual_seed(0)
        job = TrlJob(
            **{"rows": tmp_path / "rows", "weights": model, "tokenizer": model, "dtype": "float32"},
            **{"lora": lora, "batch_size": 2, "warm_up": 1, "steps": -1},
            variants=[Variant(batching, 2)],
            liger=liger,
        )
        return trl_baseline.measure(job)["losses"][0]

    expected = losses("padded", liger=False)
    with interpreted_liger() as launches, reference_flash_kernels() as calls:
        assert losses(FLASH, liger=True) == pytest.approx(expected, rel=1e-5)

    assert calls.count("backward") == launches["_swiglu_backward_kernel"] == 2 * 2
    assert launches["_rms_norm_backward_kernel"] and launches["_triton_rope"]
