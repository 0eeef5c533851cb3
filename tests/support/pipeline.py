"""The core's steps, chained without Prefect."""

import json
from pathlib import Path

from sft_core.commands.preview import Preview
from sft_core.config.recipe import Request, Resolved, resolve
from sft_core.pipeline import dry_run as inputs
from sft_core.pipeline import pins
from sft_core.pipeline import works as steps

ROOT = Path(__file__).parents[2]


def recipe_of(name, model, data, /, **overrides):
    data = [str(each) for each in data] if isinstance(data, list) else str(data)
    return resolve(Request(recipe=name, model=str(model), data=data, overrides=overrides)).recipe


def previewed(home, recipe):
    return list(Preview(home, recipe))


class Prepared(inputs.Prepared):
    def __init__(self, home, recipe, weights=False):
        self.home, self.done = home, {}
        resolved = Resolved(recipe=recipe, demo=False, track=recipe.name)
        super().__init__(recipe, pins.pin_all(home, resolved), self.do, for_model=weights)
        self.tokenize, self.template, self.balance = self.tokens, self.text, self.examples
        self.download = self.done["download"]
        self.outputs = [self.download, self.balance, self.template, self.tokenize]

    def do(self, work):
        output = work.do(self.home)
        self.done.setdefault(work.step, output)
        return output

    @property
    def train(self):
        return steps.train(self.home, self.recipe, self.inputs, self.tokens)


def rejections(output):
    return [
        json.loads(line) for line in (output.folder / "rejected.jsonl").read_bytes().splitlines()
    ]
