"""Nights in process, with the real data steps, validation, gate, publisher and gc.

Only the two workers are stood in for. Training writes a file that says how good the model is, and
scoring reads that, so that a test can choose each model's quality.
"""

import json
from dataclasses import replace
from datetime import UTC, datetime
from uuid import uuid4

import numpy as np
import pandas as pd

from sft_core.config.layers import merge
from sft_core.config.recipe import Request, resolve
from sft_core.inference.jobs import SCORES
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.modes import mode_of
from sft_core.pipeline.step import built_in_step
from sft_core.pipeline.steps.validate import score_and_decide
from sft_core.release.publish import Publisher
from sft_core.store.champions import read_champions
from sft_core.store.home import Home
from sft_core.store.runs import RunRecord
from sft_core.text.token_rows import TokenRows
from sft_core.training import launcher
from sft_core.training.learnt import save_learnt
from tests.support.pipeline import train_work_of
from tests.support.trainings import SOME_STATS

WEIGHTS = "adapter_model.safetensors"


class League:
    def __init__(self, folder, base, data, **settings):
        self.home, self.track, self.before_scoring = Home(folder / "home"), "mine", None
        self.notes_row_ids = True
        data = data if isinstance(data, dict) else {"path": str(data)}
        own = {"model": {"name": str(base)}, "data": data | {"holdout": 0.5}}
        self._settings, self._file = merge(own, settings), folder / "mine.yaml"

    @property
    def champions(self):
        return read_champions(self.home, self.track)

    def prepare(self, **settings):
        own = {"extends": "cot-verify", **merge(self._settings, settings)}
        self._file.write_text(json.dumps(own))
        return self.prepare_file(self._file)

    def prepare_file(self, file):
        resolved = resolve(Request(recipe=str(file)))
        self.recipe = resolved.recipe
        record = {"recipe": self.track, "started": datetime.now(UTC), "state": "completed"}
        stored = self.recipe.model_dump(mode="json")
        RunRecord(id=str(uuid4()), settings=stored, **record).store(self.home)
        return LazySteps(self.home, resolved, lambda work: self.do(work))

    def train(self, prepared, accuracy):
        """A model that is right on that share of the groups, and on all that a worse one is."""

        def pretend(_settings, output, rows, **_):
            _write_model(output, accuracy, str(uuid4()))
            examples = TokenRows(rows).examples
            np.save(output / "groups.npy", examples["group"])
            if self.notes_row_ids:
                np.save(output / "rows.npy", examples["id"])
            return SOME_STATS

        work = train_work_of(prepared)
        return replace(work, version=str(uuid4()), function=pretend).do(self.home)

    def validate(self, prepared, trained):
        return score_and_decide(
            prepared, prepared.do, prepared["grade"], prepared["balance"], trained
        )

    def night(self, accuracy, **settings):
        prepared = self.prepare(**settings)
        validation, self.found = self.validate(prepared, self.train(prepared, accuracy))
        self.publish(validation)
        return validation

    def nightly(self, increment=0.9, full=0.9, **settings):
        """A night of the real train step, with its fallback. Returns each try's mode, and keeps
        the last `validation`. The arguments say how good each kind of training turns out."""
        self._accuracies = {True: increment, False: full}
        steps, train, modes = self.prepare(**settings), built_in_step("train"), []
        trained = steps["train"]
        while True:
            modes.append(mode_of(trained))
            self.validation, self.found = self.validate(steps, trained)
            if not self.validation.falls_back:
                self.publish(self.validation)
                return modes
            trained = steps.perform(train, steps["grade"], steps["tokenize"], self.validation)

    def _learn(self, settings, output, rows, table, start=None, **_):
        _write_model(output, self._accuracies[settings.increment is not None], output.parent.name)
        save_learnt(output, TokenRows(rows), table, start)
        return SOME_STATS

    def publish(self, validation):
        if validation.champions_trust:
            self.publisher.renew(validation.champions_trust, upload=False)
        if validation.decision.promoted:
            self.publisher.promote("run", validation)

    @property
    def publisher(self):
        return Publisher(self.home, self.track, self.recipe, self.do)

    def do(self, work):
        if work.step == "score":
            if interruption := self.before_scoring:
                self.before_scoring = None
                interruption()
            work = replace(work, function=_score)
        if work.function is launcher.train:
            work = replace(work, function=self._learn)
        return work.do(self.home)


def _write_model(output, accuracy, name):
    (output / "model").mkdir()
    (output / "model" / WEIGHTS).write_text(json.dumps([accuracy, name]))
    (output / "model/adapter_config.json").write_text('{"target_modules": []}')


def _score(settings, output, rows, adapter=None, **_):
    accuracy = json.loads((adapter / WEIGHTS).read_text())[0] if adapter else 0.5
    tokens = TokenRows(rows)
    table = pd.DataFrame(tokens.examples[tokens.stable_sample(settings.max_rows)])[
        ["id", "group", "label"]
    ]
    is_right = table.group.rank(method="dense", pct=True) <= accuracy
    choices = list(np.eye(2)[np.where(is_right, table.label, 1 - table.label) % 2])
    loss = np.where(table.label < 0, 2.0, 1.0)
    table.assign(choices=choices, loss=loss, tokens=1, bytes=1).to_parquet(output / SCORES)
    return {}
