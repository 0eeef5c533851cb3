"""Jobs under a real Slurm."""

import json
import os
import subprocess
import sys

import pytest

from sft_core.config.layers import merge
from sft_core.host.hardware import gpus
from tests.support.commands import BIN, QUICK, User, wait_for
from tests.support.pipeline import ROOT
from tests.support.rows import graded, write_jsonl
from tests.support.slurm import cluster, needs_slurm

pytestmark = [needs_slurm, pytest.mark.skipif(bool(gpus()), reason="its GPUs are made up")]

# What a run would train on, if the files that Slurm hands out were GPUs.
NODES = """
import json, os, sys
from sft_core.base.errors import BadInput
from sft_core.config.settings import TrainSettings
from sft_core.host import devices, hardware

visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0,1").split(",")
hardware.gpus = devices.gpus = lambda: [hardware.Gpu(int(n), n, 1, 8.0) for n in visible]
try:
    nodes = devices.training_nodes(TrainSettings(**json.loads(sys.argv[1])))
    print(json.dumps([[it.in_slurm, it.slots[: it.processes]] for it in nodes]))
except BadInput as error:
    print(json.dumps(str(error)))
"""
ALL_FOUR = [["one", [0, 1]], ["two", [0, 1]]]


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    with cluster() as variables:
        path = f"{BIN}:{os.environ['PATH']}"
        user = User(tmp_path_factory.mktemp("slurm"), PATH=path, **variables)
        (user.folder / "nodes.py").write_text(NODES)
        yield user


def slurm(user, *command):
    options = {"cwd": user.folder, "env": user.environment, "text": True, "timeout": 120}
    return subprocess.check_output(list(map(str, command)), **options).strip()


@pytest.mark.parametrize(
    ("asked", "train", "expected"),
    [
        ("--nodes=2 --gpus-per-node=2", {}, ALL_FOUR),
        ("--nodes=2 --ntasks-per-node=2 --gpus-per-task=1", {}, ALL_FOUR),
        ("--nodes=2 --gpus=3", {}, [["one", [0, 1]], ["two", [0]]]),
        ("--nodelist=two --gres=gpu:1", {}, [["two", [0]]]),
        ("--nodes=2 --gres=gpu:2", {"processes": 3}, [["one", [0, 1]], ["two", [0]]]),
        ("--nodes=2 --gres=gpu:2", {"processes": 1}, [["one", [0]]]),
        (
            "--nodes=2 --gres=gpu:2",
            {"processes": 5},
            "train.processes is 5, but the Slurm job has 4 GPUs.",
        ),
    ],
)
def test_a_run_takes_the_gpus_that_its_job_has(user, asked, train, expected):
    command = f"{sys.executable} nodes.py '{json.dumps(train)}'"
    (out := user.folder / "out").unlink(missing_ok=True)
    slurm(user, "sbatch", *asked.split(), "--output=out", "--wrap", command)

    assert json.loads(wait_for(lambda: out.exists() and out.read_text(), 60)) == expected


def test_a_run_that_would_use_other_jobs_gpus_or_be_started_twice_is_refused(user):
    program = (sys.executable, "nodes.py", "{}")
    outside = slurm(user, "salloc", "--quiet", "--gres=gpu:1", *program)
    twice = slurm(user, "srun", "--nodes=2", "--gres=gpu:2", *program).splitlines()

    assert "start it on a node of the Slurm job" in outside
    assert sorted(twice) == [
        '"srun has started sft several times. Leave srun out: sft starts its ranks."',
        json.dumps(ALL_FOUR),
    ]


def test_the_example_trains_on_two_nodes_and_resumes_on_its_own_rows_when_its_time_is_up(
    user, model_folder
):
    write_jsonl(user.folder / "graded.jsonl", graded(150))
    own = {"model": {"name": str(model_folder())}, "data": {"path": "graded.jsonl"}}
    recipe = user.recipe("quick", **merge(merge(QUICK, own), {"train": {"max_steps": 120}}))
    asked = ("--parsable", "--gpus-per-node=1", "--output=log", ROOT / "examples/train.sbatch")
    job = slurm(user, "sbatch", *asked, recipe)

    def field(name):
        return slurm(user, "squeue", "--noheader", "--states=all", "--job", job, "-O", name)

    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")))
    steps = slurm(user, "squeue", "--noheader", "--steps", "--format=%j %N").splitlines()
    write_jsonl(user.folder / "graded.jsonl", graded(150) + graded(200)[150:])
    slurm(user, "scancel", "--batch", "--signal=USR1", job)
    wait_for(lambda: field("State") == "PENDING")
    left = user.processes("sft_core.training")
    wait_for(lambda: field("State") not in ("PENDING", "RUNNING", "COMPLETING"))
    second, first = user.records()

    assert field("State") == "COMPLETED", (user.folder / "log").read_text()
    assert {each.split()[1] for each in steps if each.startswith("python")} == {"one", "two"}
    assert not left
    assert (first.state, second.outcome, second.resumes) == ("failed", "promoted", first.id)
    assert second.training["processes"] == 2
    assert second.training["resumed_from"] >= 20
    assert second.data.sources[0].rows == first.data.sources[0].rows
