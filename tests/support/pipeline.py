"""The core's steps, chained without Prefect."""

import json
from pathlib import Path

from sft_core import pins, steps
from sft_core.preview import Preview
from sft_core.recipe import Request, resolve
from sft_core.store.outputs import UNBUILT

ROOT = Path(__file__).parents[2]


def recipe_of(name, model, data, /, **overrides):
    data = [str(each) for each in data] if isinstance(data, list) else str(data)
    return resolve(Request(recipe=name, model=str(model), data=data, overrides=overrides)).recipe


def previewed(home, recipe):
    return list(Preview(home, recipe))


class Prepared:
    def __init__(self, home, recipe, weights=False):
        self.home, self.recipe, pinned = home, recipe, pins.pin(recipe)
        self.download = steps.rows(recipe, pinned).do(home)
        rows, files = self.download.part("rows"), steps.file_names(self.download)
        tokenizer = steps.tokenizer(recipe, pinned).do(home).part("tokenizer")
        base = steps.weights(pinned.model).do(home).part("weights") if weights else UNBUILT
        self.inputs = steps.Downloaded(rows, files, pinned.model, tokenizer, base)
        self.balance = steps.balance(recipe, rows, files).do(home)
        self.template = steps.template(recipe, self.balance.part("rows"), tokenizer, files).do(home)
        self.tokenize = steps.tokenize(recipe, self.template.part("rows"), tokenizer, files).do(
            home
        )
        self.outputs = [self.download, self.balance, self.template, self.tokenize]

    @property
    def train(self):
        rows, holdout = self.tokenize.part("train"), self.tokenize.part("holdout")
        return steps.train(self.recipe, self.inputs, rows, holdout, self.home.root)


def rejections(output):
    return [
        json.loads(line) for line in (output.folder / "rejected.jsonl").read_bytes().splitlines()
    ]
