"""Which builds of torch are refused on which hosts, and what is advised in their place."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import pynvml
import pytest
import torch

from sft_core.base.errors import Failure, Transient
from sft_core.host import hardware, torch_build
from sft_core.host.torch_build import PUBLISHED, Answer, runs_on
from sft_core.pipeline.preflight import check_machine
from tests.support.commands import invoke
from tests.support.cuda import A100, H100, RTX_4090, T4, Card, host_with
from tests.support.pipeline import recipe_of
from tests.support.rows import graded, write_jsonl

V100 = Card("Tesla V100-SXM2-32GB", 32768, "7.0")
B200 = Card("NVIDIA B200", 183359, "10.0")
K80 = Card("Tesla K80", 11441, "3.7")

PYPI = "2.13.0", "13.0", [*PUBLISHED["13.0"], "compute_120"]
CU126 = "2.13.0+cu126", "12.6", PUBLISHED["12.6"]
CPU = "2.13.0+cpu", None, []


def own_build(*architectures):
    return "2.13.0a0+git1234567", "12.8", architectures


@pytest.fixture
def installed(tmp_path):
    """A host with this torch, driver and cards. Yields the mock by which torch is asked."""

    @contextmanager
    def host(build, driver, *cards, starts_cuda=False, visible=None):
        version, cuda, architectures = build
        (tmp_path / "version.py").write_text(f"cuda = {cuda!r}")
        files = SimpleNamespace(locate_file=lambda _: tmp_path / "version.py")
        answer = Answer(architectures, starts_cuda)
        with (
            host_with(*cards, visible=visible),
            patch.object(pynvml, "nvmlSystemGetDriverVersion", return_value=driver),
            patch.multiple(hardware, version=lambda _: version, distribution=lambda _: files),
            patch.object(torch_build, "_ask_torch", return_value=answer) as asked,
        ):
            yield asked

    return host


def check(**train):
    check_machine(recipe_of("cot-verify", "owner/model", "rows.jsonl", train=train))


@pytest.mark.parametrize(
    ("build", "driver", "cards", "message"),
    [
        (PYPI, "580.65.06", [V100], r"no kernels for GPU 0, a Tesla V100.*whl/cu126`\.$"),
        (PYPI, "535.104.05", [V100], r"no kernels.*torch==2\.13\.0 --index-url .*whl/cu126"),
        (PYPI, "570.86.15", [H100], r"driver 580 or later.* has 570\.86\.15.*whl/cu126"),
        (PYPI, "570.86.15", [B200], "driver 580 or later.*whl/cu129"),
        (PYPI, "470.57.02", [A100], r"Upgrade the driver to 580 or later\.$"),
        (PYPI, "470.57.02", [V100], "Upgrade the driver to 525 or later.*whl/cu126"),
        (PYPI, "580.65.06", [A100, V100, A100], "GPU 1.*whl/cu126.*train.devices=0,2"),
        (PYPI, "470.57.02", [K80], "No build of PyTorch's own"),
        (CU126, "580.65.06", [B200], "no kernels.*whl/cu130"),
        (own_build("sm_86"), "580.65.06", [A100], "built for sm_86"),
        (CPU, "580.65.06", [H100], 'without CUDA.*whl/cu130.*CUDA_VISIBLE_DEVICES=""'),
        (("2.13.0", None, []), "550.54.15", [T4], "without CUDA.*whl/cu126"),
    ],
)
def test_a_torch_that_cannot_use_the_gpus_is_refused_with_the_index_of_one_that_can(
    installed, build, driver, cards, message
):
    with installed(build, driver, *cards), pytest.raises(Failure, match=message) as refusal:
        check()

    assert not isinstance(refusal.value, Transient)


@pytest.mark.parametrize(
    ("build", "driver", "cards", "options", "is_asked"),
    [
        pytest.param(PYPI, "580.65.06", [T4, RTX_4090, B200], {}, False, id="as published"),
        pytest.param(CU126, "525.60.13", [V100], {}, False, id="an earlier minor version"),
        pytest.param(CU126, "590.44.01", [H100], {}, False, id="a later driver"),
        pytest.param(PYPI, "535.104.05", [H100], {"starts_cuda": True}, True, id="cuda-compat"),
        pytest.param(own_build("sm_80"), "570.86.15", [RTX_4090], {}, True, id="same major"),
        pytest.param(own_build("compute_80"), "570.86.15", [B200], {}, True, id="PTX"),
        pytest.param(PYPI, "580.65.06", [V100, A100], {"visible": "1"}, False, id="hidden"),
        pytest.param(CPU, "580.65.06", [H100], {"visible": ""}, False, id="the CPU, asked for"),
        pytest.param(PYPI, None, [], {}, False, id="no driver"),
    ],
)
def test_a_working_host_passes_and_a_common_one_without_starting_torch(
    installed, build, driver, cards, options, is_asked
):
    with installed(build, driver, *cards, **options) as asked:
        check()

    assert asked.called == is_asked


def test_only_the_gpus_of_the_run_have_to_suit(installed):
    with installed(PYPI, "580.65.06", A100, V100):
        check(devices=[0])
        with pytest.raises(Failure, match="no kernels"):
            check(devices=[1])


def test_plan_gives_the_same_refusal(installed, model_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "home"))
    data = write_jsonl(tmp_path / "rows.jsonl", graded(40))
    arguments = ["plan", "cot-verify", "--model", str(model_folder()), "--data", str(data)]
    with installed(PYPI, "580.65.06", V100), pytest.raises(Failure, match="whl/cu126"):
        invoke(*arguments)


def test_the_builds_and_what_they_run_on_are_as_torch_itself_has_them():
    for cuda, architectures in PUBLISHED.items():
        built = torch.cuda.PYTORCH_RELEASES_CODE_CC[cuda]["x86_64"]
        assert set(architectures) == {f"sm_{each}" for each in built}
        for device in (37, 52, 60, 61, 70, 75, 80, 86, 89, 90, 100, 103, 120, 121):
            runs = any(torch.cuda._code_compatible_with_device(device, each) for each in built)
            assert runs_on(architectures, device // 10 + device % 10 / 10) == runs


def test_code_for_one_architecture_or_family_runs_on_no_other():
    assert runs_on(["sm_100a"], 10.0) and not runs_on(["sm_100a", "compute_90a"], 10.3)
    assert runs_on(["compute_100f"], 10.3) and not runs_on(["compute_100f"], 12.0)


def test_the_installed_torch_is_read_as_it_describes_itself():
    assert hardware.cuda_of_torch() == torch.version.cuda
    assert torch_build._ask_torch() == (torch.cuda.get_arch_list(), torch.cuda.is_available())
