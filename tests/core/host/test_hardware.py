"""What a run makes of the devices that NVIDIA's driver lists."""

import base64
import json
import time

import pynvml
import pytest

from sft_core.base.errors import BadInput, Failure
from sft_core.base.frozen import Frozen
from sft_core.config.recipe import Request, built_in_names, resolve
from sft_core.host import hardware
from sft_core.host.devices import this_host
from sft_core.host.hardware import cuda_name, gpus, precision_for, visible_gpus_env
from sft_core.model.spec import runtime_for
from sft_core.pipeline.preflight import check_machine
from sft_core.training.job import settings_for
from sft_core.training.launcher import launchers
from tests.support.cuda import (
    A100,
    DISPLAY,
    DIVIDED,
    H100,
    RTX_4090,
    T4,
    Driver,
    host_with,
    slice_id,
)
from tests.support.pipeline import recipe_of

MIXED = (A100, DISPLAY, A100)


def recipe(**overrides):
    return recipe_of("cot-verify", "owner/model", "rows.jsonl", **overrides)


@pytest.mark.parametrize(
    ("cards", "visible", "train", "slots", "processes", "dtype", "gigabytes"),
    [
        ([T4], None, {}, (0,), 1, "float16", 16),
        ([RTX_4090], None, {}, (0,), 1, "bfloat16", 26),
        ([A100] * 2, None, {}, (0, 1), 2, "bfloat16", 43),
        ([H100] * 4, "3, GPU-00000001", {}, (3, 1), 2, "bfloat16", 86),
        (MIXED, None, {}, (0, 1, 2), 3, "float16", 4),
        (MIXED, None, {"devices": "0,2"}, (0, 2), 2, "bfloat16", 43),
        (MIXED, None, {"processes": 1}, (0, 2), 1, "bfloat16", 43),
        (MIXED, "0,2", {}, (0, 2), 2, "bfloat16", 43),
        ([DIVIDED], slice_id(0, 0), {}, (1,), 1, "bfloat16", 42),
        ([DIVIDED], slice_id(0, 1), {}, (2,), 1, "bfloat16", 10),
        ([DIVIDED], "0", {}, (1,), 1, "bfloat16", 42),
        ([DIVIDED], None, {}, (1, 2), 1, "bfloat16", 10),
        ([DIVIDED, H100], None, {}, (1,), 1, "bfloat16", 86),
        ([DIVIDED, H100], None, {"devices": 2}, (2,), 1, "bfloat16", 42),
    ],
)
def test_only_the_chosen_devices_count(
    home, tmp_path, cards, visible, train, slots, processes, dtype, gigabytes
):
    with host_with(*cards, visible=visible):
        runtime, precision = runtime_for(home, own := recipe(train=train)), precision_for(own)
    [node] = runtime.nodes

    assert (runtime.cuda, node.slots, node.processes, precision) == (True, slots, processes, dtype)
    assert round(runtime.device.memory / 1e9) == gigabytes


@pytest.mark.parametrize("visible", ["", "-1"])
def test_an_empty_list_of_visible_devices_means_the_cpu(tmp_path, visible):
    with host_with(H100, visible=visible):
        assert gpus() == ()


def test_workers_are_given_a_mig_slice_by_its_id(tmp_path):
    with host_with(H100, DIVIDED, visible=slice_id(1, 1)):
        node = this_host(recipe().train)
        [launcher], scorer = launchers([node], True, Frozen()), visible_gpus_env(list(node.slots))
    [world] = (each for each in launcher.arguments if each.startswith("--world_info="))

    assert json.loads(base64.urlsafe_b64decode(world.partition("=")[2])) == {
        "localhost": [slice_id(1, 1)]
    }
    assert scorer["CUDA_VISIBLE_DEVICES"] == slice_id(1, 1)


@pytest.mark.parametrize(
    ("card", "overrides", "message"),
    [
        (T4, {"model": {"dtype": "bfloat16"}}, "the Tesla T4 has no bfloat16"),
        (T4, {"model": {"attention": "flash_attention_2"}}, "flash-attn runs only"),
        (H100, {"model": {"attention": "flash_attention_2", "dtype": "float32"}}, "runs only"),
        (DIVIDED, {"train": {"processes": 2}}, "a MIG slice cannot train together"),
    ],
)
def test_what_the_card_cannot_do_is_refused_at_once(tmp_path, card, overrides, message):
    with host_with(card), pytest.raises(BadInput, match=message):
        check_machine(recipe(**overrides))


def test_without_a_driver_there_is_no_gpu_and_one_that_hangs_is_named(tmp_path, monkeypatch):
    with host_with():
        assert (gpus(), hardware.driver_version()) == ((), None)
    with host_with(H100):
        assert hardware.driver_version() == "580.65.06"
    monkeypatch.setattr(hardware, "_ANSWER_SECONDS", 0.1)
    monkeypatch.setattr(Driver, "nvmlInitWithFlags", lambda *_: time.sleep(2) or 1)
    with host_with(H100), pytest.raises(Failure, match="has hung"):
        gpus()


@pytest.mark.parametrize("fault", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_NO_PERMISSION])
def test_a_bad_gpu_is_left_out_and_the_cpu_never_takes_its_place(monkeypatch, fault):
    hand_out = Driver.nvmlDeviceGetHandleByIndex_v2
    monkeypatch.setattr(
        Driver,
        "nvmlDeviceGetHandleByIndex_v2",
        lambda self, index, handle: hand_out(self, index, handle) if index.value else fault,
    )
    with host_with(H100, H100, H100):
        assert [gpu.index for gpu in gpus()] == [1, 2]
    with host_with(H100), pytest.raises(Failure, match="None of this host's GPUs"):
        gpus()
    with host_with(H100, H100, visible="0"), pytest.raises(Failure, match="no usable GPU"):
        gpus()


def test_a_driver_that_does_not_match_its_library_fails_unless_the_cpu_is_asked_for(monkeypatch):
    mismatch = pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH
    monkeypatch.setattr(Driver, "nvmlInitWithFlags", lambda *_: mismatch)
    with host_with(H100), pytest.raises(Failure, match="driver does not work"):
        gpus()
    with host_with(H100, visible=""):
        assert gpus() == ()


def fail_for_card(monkeypatch, call, card, fault):
    working = getattr(Driver, call, lambda *_: pynvml.NVML_SUCCESS)

    def answer(self, handle, *rest):
        return fault if self._device(handle).card == card else working(self, handle, *rest)

    monkeypatch.setattr(Driver, call, answer, raising=False)


@pytest.mark.parametrize("fault", [pynvml.NVML_ERROR_GPU_IS_LOST, pynvml.NVML_ERROR_UNKNOWN])
@pytest.mark.parametrize(
    "call",
    [
        "nvmlDeviceGetCudaComputeCapability",
        "nvmlDeviceGetMemoryInfo",
        "nvmlDeviceGetUUID",
        "nvmlDeviceGetName",
        "nvmlDeviceGetMaxMigDeviceCount",
        "nvmlDeviceGetMigDeviceHandleByIndex",
        "nvmlDeviceGetMigMode",
    ],
)
def test_one_gpu_of_eight_is_left_out_whichever_call_finds_it_lost(monkeypatch, call, fault):
    fail_for_card(monkeypatch, call, 3, fault)
    with host_with(*[H100] * 8):
        assert this_host(recipe().train).slots == (0, 1, 2, 4, 5, 6, 7)


@pytest.mark.parametrize("call", ["nvmlDeviceGetCount_v2", "nvmlSystemGetDriverVersion"])
def test_an_error_of_the_driver_as_a_whole_fails_the_run(monkeypatch, call):
    monkeypatch.setattr(Driver, call, lambda *_: pynvml.NVML_ERROR_UNKNOWN)
    with host_with(H100), pytest.raises(Failure, match="driver does not work"):
        check_machine(recipe())


def test_a_driver_that_fails_later_does_not_cost_a_finished_training(monkeypatch):
    with host_with(H100):
        gpus()
        monkeypatch.setattr(pynvml, "nvmlSystemGetDriverVersion", None)

        assert hardware.driver_version() == "580.65.06"


def test_workers_get_the_gpus_after_a_bad_one_by_id_as_cuda_numbers_them_anew(monkeypatch):
    fail_for_card(monkeypatch, "nvmlDeviceGetUUID", 1, pynvml.NVML_ERROR_NO_PERMISSION)
    with host_with(H100, H100, H100):
        assert [cuda_name(gpu.index)[:12] for gpu in gpus()] == ["0", "GPU-00000002"]


def test_a_card_in_mig_mode_with_no_slice_for_us_is_left_out(monkeypatch):
    def mode(self, handle, current, _pending):
        current._obj.value = self._device(handle).card == 0
        return pynvml.NVML_SUCCESS

    monkeypatch.setattr(Driver, "nvmlDeviceGetMigMode", mode, raising=False)
    fail_for_card(
        monkeypatch, "nvmlDeviceGetMigDeviceHandleByIndex", 0, pynvml.NVML_ERROR_NO_PERMISSION
    )
    with host_with(DIVIDED, H100):
        assert [gpu.index for gpu in gpus()] == [1]


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, "float16"),
        ({"model": "EleutherAI/pythia-410m", "data": "rows.jsonl"}, "float16"),
        ({"overrides": {"model": {"dtype": "bfloat16"}}}, "bfloat16"),
        ({"overrides": {"model": {"dtype": "auto"}}}, "bfloat16"),
        ({"demo": True}, "float32"),
        ({"model": "owner/other"}, "bfloat16"),
        ({"model": "owner/other", "overrides": {"model": {"dtype": "float16_on_gpu"}}}, "float16"),
        *[({"recipe": name}, "bfloat16") for name in built_in_names() if name != "quirky"],
    ],
    ids=str,
)
def test_on_an_a100_only_quirky_s_own_model_defaults_to_float16(options, dtype):
    with host_with(A100):
        assert precision_for(resolve(Request(**{"recipe": "quirky"} | options)).recipe) == dtype


def test_on_a_cpu_quirky_trains_as_it_did_with_auto():
    now = resolve(Request(recipe="quirky")).recipe
    with host_with():
        assert settings_for(now) == settings_for(now.but(model=now.model.but(dtype="auto")))
