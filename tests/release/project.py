"""The project in which a release was recorded, and the trainings whose keys were noted."""

import tarfile
from pathlib import Path

from sft_core.config.recipe import Request, parse_assignments, resolve
from tests.support.pipeline import Prepared

RECORDED = Path(__file__).parent / "format_1"
WRITTEN_IN = Path("/tmp/sft-release")

TRIAL = ("chat", "--model", "base", "--data", "talk.jsonl")
TRIAL += ("--set", "model.dtype=float32", "--set", "data.holdout=0.3")
TRIAL += ("--set", "train.max_steps=20", "--set", "train.learning_rate=1e-2")
LONG = ("--set", "train.max_steps=170")

# The recipe, whether at its demo size, the data, and further settings.
TRAININGS = {
    "cot-verify": ("cot-verify", False, "demo:solutions", []),
    "chat": ("chat", False, "demo:conversations", []),
    "quirky": ("quirky", False, "demo:statements", []),
    "cot-verify demo": ("cot-verify", True, None, []),
    "chat demo": ("chat", True, None, []),
    "quirky demo": ("quirky", True, None, []),
    "a verdict in an open think block": (
        "cot-verify", False, "demo:solutions", ["model.chat_template=thinking.jinja"],
    ),
    "reasoning in an open think block": (
        "chat", False, "reasoned.jsonl",
        ["model.chat_template=thinking.jinja", "data.train_on=response"],
    ),
    "reasoning as text": ("chat", False, "reasoned.jsonl", ["data.train_on=response"]),
    "tools": ("chat", False, "calls.jsonl", ["data.train_on=response"]),
    "the best checkpoint": (
        "chat", False, "talk.jsonl", ["train.keep_best=true", "train.eval_steps=5"],
    ),
}  # fmt: skip


def unpack(folder):
    with tarfile.open(RECORDED / "project.tar.xz") as archive:
        archive.extractall(folder, filter="fully_trusted")
    return folder


def training_key(home, folder, name):
    recipe, demo, data, assignments = TRAININGS[name]
    overrides = parse_assignments(["model.dtype=float32", *assignments])
    request = Request(recipe=recipe, demo=demo, model="base", data=data, overrides=overrides)
    return Prepared(home, resolve(request, folder).recipe, weights=True).train.key
