"""After an upgrade, `sft plan` says which trainings stay cached, and which a correction changes."""

import json
from dataclasses import replace
from functools import cache

import pytest

from sft_core.config.recipe import Request, parse_assignments, resolve
from sft_core.host import hardware
from sft_core.model.files import pin_files, weights_work
from sft_core.pipeline.lazy_steps import without_storing
from sft_core.pipeline.plan import Planner
from sft_core.store import NOTHING, Home
from tests.release.releases import FIRST, MISTRAINED, SECOND, SWEEP, TRIAL, at_endpoint, fields
from tests.support.commands import User
from tests.support.cuda import A100, host_with
from tests.support.rows import cued, write_jsonl

A_SWEEPS_TRIAL = ("mix.yaml", "--set", "lora.rank=1", *SWEEP[3:], "--set", "data.tuning=0.2")


@pytest.fixture(scope="module")
def user_of(tmp_path_factory):
    return cache(lambda release: User(release.unpack(tmp_path_factory.mktemp(release.name))))


def steps_of(user, name, *assignments):
    """The plan up to the train step, without the estimate of memory, which takes a worker."""
    request = Request(recipe=f"{name}.yaml", overrides=parse_assignments(assignments))
    planner = Planner(Home(user.home), resolve(request, user.folder))
    planner["train"]
    return planner.steps


def names_a_correction(step):
    return any("this version corrects" in reason for reason in step.reasons)


@pytest.mark.parametrize(
    ("release", "options"),
    [
        (FIRST, ["verifier.yaml"]),
        (FIRST, TRIAL),
        (SECOND, ["verifier.yaml"]),
        (SECOND, ["mix.yaml"]),
        (SECOND, ["sampler.yaml"]),
        (SECOND, A_SWEEPS_TRIAL),
        (SECOND, ["overlapping.yaml", "--set", "data.decontaminate=false"]),
    ],
    ids=lambda value: " ".join(value[:3]) if isinstance(value, list | tuple) else str(value),
)
def test_a_training_that_no_correction_touches_stays_cached(user_of, release, options):
    plan = json.loads(user_of(release).in_process("plan", *options, "--json"))
    [train] = [step for step in plan["steps"] if step["name"] == "train"]

    assert (train["status"], train["reasons"]) == ("cached", [])
    assert not any(step.get("missing_samples") for step in plan["steps"])
    assert fields(release.said["plan"]) <= fields(plan)


@pytest.mark.parametrize("name", MISTRAINED)
def test_a_correction_is_named_and_makes_no_sample(user_of, endpoint, name):
    steps = steps_of(user_of(SECOND), name, *at_endpoint(name, endpoint))

    assert names_a_correction(steps["train"])
    # Read rightly, the spaced file has the rows on which another recipe was trained.
    assert steps["train"].status == ("cached" if name == "spaced" else "run")
    assert not any(step.missing_samples for step in steps.values())


def test_float16_on_a_gpu_is_named_as_a_correction_and_retrains_nothing_on_a_cpu(
    tmp_path, monkeypatch
):
    user = User(SECOND.unpack(tmp_path))

    def as_if(name, dtype):
        for file in user.home.glob(f"runs/*/{name}"):
            file.write_text(file.read_text().replace('"float32"', f'"{dtype}"'))

    def train():
        return steps_of(user, "verifier", "model.dtype=float16_on_gpu")["train"]

    as_if("record.json", "auto")
    monkeypatch.setattr(hardware, "cpu_precision", lambda: "float32")
    with host_with():
        on_cpu = train()
    as_if("keys.json", "bfloat16")
    with host_with(A100):
        on_gpu = train()

    assert (on_cpu.status, on_cpu.reasons) == ("cached", ())
    assert on_gpu.status == "run" and "corrects the precision" in on_gpu.reasons[0]


def test_what_the_user_has_changed_is_not_called_a_correction(tmp_path):
    user = User(SECOND.unpack(tmp_path))
    other_setting = steps_of(user, "mix", "data.holdout=0.3")["train"]
    write_jsonl(user.folder / "even.jsonl", cued(101))

    for step in (other_setting, steps_of(user, "mix")["train"]):
        assert step.status == "depends" and not names_a_correction(step)


def test_the_weights_that_a_release_fetched_are_known_without_the_hub(own_hub, tmp_path):
    """Their digest is in the keys of a training and of a bank of samples."""
    own_hub.put("models", "owner/base", {"config.json": b"{}", "model.safetensors": b"weights"})
    home = Home(tmp_path / "home")
    work = weights_work(pin_files("model.name", "owner/base", None, "config.json"))
    with without_storing(home) as do:
        assert do(work) is NOTHING
        fetched = replace(work, version="of a release").do(home).part("weights")
        asked = own_hub.asked.total()

        assert do(work).part("weights").digest == fetched.digest
    assert own_hub.asked.total() == asked
