"""The core's steps, chained without Prefect."""

import json
from pathlib import Path

from sft_core.commands.preview import Preview
from sft_core.config.layers import merge
from sft_core.config.recipe import Request, Resolved, resolve
from sft_core.data.summary import summary_of
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.steps.validate import candidate
from sft_core.store.models import Model, StoredRecipe

ROOT = Path(__file__).parents[2]


def recipe_of(name, model, data, /, **overrides):
    data = [str(each) for each in data] if isinstance(data, list) else str(data)
    return resolve(Request(recipe=name, model=str(model), data=data, overrides=overrides)).recipe


def mix_of(name, model, sources, /, **overrides):
    """A recipe with `data.sources`, whose paths may be `Path`s."""
    overrides = merge(
        {"data": {"sources": json.loads(json.dumps(sources, default=str))}}, overrides
    )
    return resolve(Request(recipe=name, model=str(model), overrides=overrides)).recipe


def preview_of(home, recipe):
    return Preview(home, Resolved(recipe=recipe, demo=False, track=recipe.name))


def previewed(home, recipe):
    return list(preview_of(home, recipe))


class Prepared(LazySteps):
    """The data steps, done."""

    def __init__(self, home, recipe, weights=False):
        self.done, resolved = {}, Resolved(recipe=recipe, demo=False, track=recipe.name)
        super().__init__(home, resolved, self._noting, until=None if weights else "tokenize")
        self.inputs, self.balance = self["grade"], self["balance"]
        self.template, self.tokenize = self["template"], self["tokenize"]
        self.download = self.done["download"]
        self.outputs = [self.download, self.balance, self.template, self.tokenize]

    def _noting(self, work):
        output = work.do(self.home)
        self.done.setdefault(work.step, output)
        return output

    @property
    def summary(self):
        return summary_of(self.recipe.data, self.inputs.data.source, self.outputs)

    @property
    def train(self):
        return train_work_of(self)

    @property
    def base(self):
        inputs = self.inputs
        parts = {"tokenizer": inputs.tokenizer, "weights": inputs.weights, "trained": None}
        return Model(id="", recipe=StoredRecipe.of(self.recipe), base=inputs.pins.model, **parts)

    def candidate(self, trained):
        return candidate(self.recipe, self.inputs, self.balance, trained)


def train_work_of(steps):
    """What the train step asks for, not yet done."""
    results = {name: steps[name] for name in ("pin", "grade", "balance", "tokenize")}
    return LazySteps(steps.home, steps.resolved, lambda work: work, **results)["train"]


def rejections(output):
    return [
        json.loads(line) for line in (output.folder / "rejected.jsonl").read_bytes().splitlines()
    ]
