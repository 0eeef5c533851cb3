"""What a run makes of the devices that NVIDIA's driver lists."""

import base64
import json
import time

import pynvml
import pytest

from sft_core.base.errors import BadInput, Failure
from sft_core.base.frozen import Frozen
from sft_core.host import hardware
from sft_core.host.devices import this_host
from sft_core.host.hardware import gpus, precision_for, visible_gpus_env
from sft_core.model.spec import runtime_for
from sft_core.pipeline.preflight import check_machine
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
