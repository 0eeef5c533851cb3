import subprocess

from benchmarks.trl_baseline import variants
from tests.support.pipeline import ROOT


def test_on_a_gpu_trl_never_has_cudnn_with_our_padding():
    ways = variants((4,), cuda=True)

    assert {(way.cudnn, way.padding.get("pad_to_multiple_of")) for way in ways} == {
        (True, None),
        (False, 8),
    }


def test_flash_attn_is_built_only_when_asked():
    def commands(target):
        dry_run = ["make", "--dry-run", "--always-make", target, "GPUS=GPU 0"]
        return subprocess.check_output(dry_run, cwd=ROOT, text=True)

    assert "torch.cuda.is_available" in commands("setup") and "flash-attn" not in commands("setup")
    assert "--no-deps flash-attn" in commands("flash-attn")
