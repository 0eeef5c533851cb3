import subprocess

from benchmarks.trl_baseline import variants
from tests.support.pipeline import ROOT


def test_on_a_gpu_trl_never_has_cudnn_with_our_padding():
    ways = variants((4,), cuda=True)

    assert {(way.cudnn, way.padding.get("pad_to_multiple_of")) for way in ways} == {
        (True, None),
        (False, 8),
    }


def commands(target, *variables):
    dry_run = ["make", "--dry-run", "--always-make", "--no-print-directory", target, "GPUS=GPU 0"]
    return subprocess.check_output([*dry_run, *variables], cwd=ROOT, text=True)


def test_flash_attn_is_built_only_when_asked():
    assert "torch.cuda.is_available" in commands("setup") and "flash-attn" not in commands("setup")
    assert "--no-deps flash-attn" in commands("flash-attn")


def test_without_a_venv_the_gpu_check_takes_the_hosts_python_and_installs_nothing():
    said = commands("gpu-check", "BIN=nowhere", "PYTHON=python3", "OUT=/results")

    assert said == "python3 -m benchmarks.gpu_check '/results/gpu-check.json'\n"
