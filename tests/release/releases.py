"""The releases, the project in which each was recorded, and the trainings whose keys were noted."""

import json
import tarfile
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd

from sft_core.config.recipe import Request, parse_assignments, resolve
from sft_core.store.home import Home
from tests.support.pipeline import Prepared

WRITTEN_IN = Path("/tmp/sft-release")


@dataclass(frozen=True)
class Release:
    name: str
    commit: str

    @property
    def folder(self):
        return Path(__file__).parent / self.name

    @cached_property
    def said(self):
        """What its commands printed."""
        return self.read("said.json")

    def read(self, name):
        return json.loads((self.folder / name).read_text())

    def unpack(self, folder):
        with tarfile.open(self.folder / "project.tar.xz") as archive:
            archive.extractall(folder, filter="fully_trusted")
        return folder

    def __str__(self):
        return self.name


RELEASES = FIRST, SECOND = Release("first", "5619491"), Release("second", "59db194")

TRIAL = ("chat", "--model", "base", "--data", "talk.jsonl")
TRIAL += ("--set", "model.dtype=float32", "--set", "data.holdout=0.3")
TRIAL += ("--set", "train.max_steps=20", "--set", "train.learning_rate=1e-2")
LONG = ("--set", "train.max_steps=170")
SWEEP = ("mix.yaml", "--try", "lora.rank=1,2", "--set", "train.max_steps=4")

DEMOS = ("cot-verify demo", "chat demo", "quirky demo")
TINY_GENERATOR = ["data.sample.models=[generator]", "data.sample.max_problems=60"]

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
    # From the second release on.
    "sample-verify": ("sampler.yaml", False, None, []),
    "sample-verify demo": ("sample-verify", True, None, TINY_GENERATOR),
    "right samples as chat rows": (
        "sampler.yaml", False, None, ["data.sample.keep=right", "data.balance=none"],
    ),
    "a mix": ("mix.yaml", False, None, []),
    "a mix of even sources, balanced": ("mix.yaml", False, None, ["data.balance=both"]),
    "a mix with plain rows": (
        "mix.yaml", False, None, ["data.sources.talk={path: talk.jsonl, verdict: false}"],
    ),
    "a mix of uneven sources, unbalanced": ("uneven.yaml", False, None, ["data.balance=none"]),
    "one uneven source, balanced": ("plain.yaml", False, "rare.jsonl", []),
    "group_by": ("plain.yaml", False, "topics.jsonl", ["data.group_by=[topic]"]),
    "where and max_rows": (
        "plain.yaml", False, None, ["data.where.kind=[0, 1]", "data.max_rows=40"],
    ),
    "a sweep's trial": ("mix.yaml", False, None, ["data.tuning=0.2"]),
    "a named set": ("plain.yaml", False, None, ["validation.sets.hard=hard.jsonl"]),
    "an overlapping set, left out": ("overlapping.yaml", False, None, ["data.decontaminate=true"]),
    "an overlapping set, left in": ("overlapping.yaml", False, None, ["data.decontaminate=false"]),
    "a workbook": ("plain.yaml", False, "even.xlsx", []),
    "every weight": ("plain.yaml", False, None, ["lora.rank=0"]),
}  # fmt: skip

# Recipes that the second release trained on something that it should not have.
MISTRAINED = ("overlapping", "uneven", "wrapped", "best", "spaced", "misgraded")
# Those whose samples came from `sample.endpoint`, which the commands are given with `--set`.
AT_AN_ENDPOINT = ("misgraded", "sample-verify demo")


def at_endpoint(name, server):
    return [f"data.sample.endpoint={server.origin}"] if name in AT_AN_ENDPOINT else []


def prepared(folder, name, server):
    """The data steps of one of `TRAININGS` or `MISTRAINED`, done in the project's own home."""
    recipe, demo, data, assignments = TRAININGS.get(name, (f"{name}.yaml", False, None, []))
    overrides = parse_assignments(["model.dtype=float32", *assignments, *at_endpoint(name, server)])
    request = Request(recipe=recipe, demo=demo, model="base", data=data, overrides=overrides)
    return Prepared(Home(folder / "home"), resolve(request, folder).recipe, weights=True)


def held_out_groups(steps):
    groups = pd.read_parquet(steps.balance.folder / "rows/holdout.parquet").group
    return sorted(f"{group:016x}" for group in groups.unique())


def fields(value, prefix=""):
    """The dotted names of a JSON value's fields."""
    if isinstance(value, list):
        return {name for each in value for name in fields(each, prefix)}
    own = value.items() if isinstance(value, dict) else ()
    return {name for key, each in own for name in (prefix + key, *fields(each, f"{prefix}{key}."))}
