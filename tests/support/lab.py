"""Finished runs with real weights and whole records, made in this process.

Only the launcher is stood in for, by a few steps of Adam that depend on the recipe's settings.
"""

import json
from contextlib import ExitStack
from datetime import UTC, datetime
from random import Random
from uuid import uuid4

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM

from sft_core.base.errors import Failure
from sft_core.config.layers import merge
from sft_core.config.recipe import Request, resolve, with_settings
from sft_core.evaluation.validation import VALIDATION
from sft_core.model.paths import choose_path
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.pins import PINS
from sft_core.pipeline.steps.validate import score_and_decide
from sft_core.release.publish import Publisher
from sft_core.store import Home
from sft_core.store.runs import RunKeys, RunRecord, StepRecord
from sft_core.text.token_rows import TokenRows
from sft_core.training import launcher
from sft_core.training.launcher import environment_of
from tests.support.commands import QUICK
from tests.support.engines import engines_in_process
from tests.support.rows import write_jsonl
from tests.support.trainings import SOME_STATS


class Lab(ExitStack):
    """While it is open, SFT_HOME is in `folder`, and the recipe `mine.yaml` is there."""

    def __init__(self, folder, base, rows, **settings):
        super().__init__()
        self.folder, self.home, self.built = folder, Home(folder / "home"), []
        self.data, self.recipe = write_jsonl(folder / "rows.jsonl", rows), folder / "mine.yaml"
        own = {
            "model": {"name": str(base)},
            "data": {"path": "rows.jsonl"},
            "train": {"max_steps": 60, "learning_rate": 5e-3},
        }
        settings = merge(merge(QUICK, own), settings)
        self.recipe.write_text(json.dumps({"extends": "cot-verify", **settings}))
        patch = self.enter_context(pytest.MonkeyPatch.context())
        patch.setenv("SFT_HOME", str(self.home.root))
        patch.setattr(launcher, "train", _train)
        self.enter_context(engines_in_process())

    def request(self, **overrides):
        return with_settings(Request(recipe=str(self.recipe), overrides=overrides))

    def run(self, request=None, promote=False, pins=None, **overrides):
        """Returns its id. `built` gets the kind of each piece of work that was not cached."""
        resolved, run, keys = resolve(request or self.request(**overrides)), str(uuid4()), []

        def do(work):
            keys.append(work.key)
            output = work.do(self.home)
            self.built += [work.step] * (not output.cached)
            return output

        steps = LazySteps(self.home, resolved, do, pin=pins)
        steps["pin"].store(self.home, self.home.runs / run / PINS)
        record = RunRecord(
            id=run,
            recipe=resolved.recipe.name,
            line=resolved.track,
            started=datetime.now(UTC),
            settings=resolved.recipe.model_dump(mode="json"),
        )
        try:
            trained = steps["train"]
        except Failure as failure:
            record.ending("failed", failure.exit_status, error=str(failure)).store(self.home)
            return run
        self.validation, _ = score_and_decide(steps, do, steps["grade"], steps["balance"], trained)
        self.validation.save(self.home.runs / run / VALIDATION)
        step = StepRecord(
            name="train", status="ran", output=trained.folder, figures=trained.figures
        )
        found = {"model": trained.folder / "model", "metrics": self.validation.metrics}
        record.but(steps=(step,)).ending("completed", 0, **found).store(self.home)
        RunKeys(keys={"train": trained.manifest.key}, used=tuple(keys)).store(self.home, run)
        if promote:
            forced = self.validation.decision.but(promoted=True, verdict="forced")
            publisher = Publisher(self.home, resolved.track, resolved.recipe, do)
            publisher.promote(run, self.validation.but(decision=forced))
        return run


def _train(settings, output, execution, rows, weights, **_):
    base, rows = AutoModelForCausalLM.from_pretrained(weights), TokenRows(rows)
    torch.manual_seed(settings.seed)
    model = get_peft_model(base, LoraConfig(r=8, lora_alpha=32, target_modules="all-linear"))
    optimizer, history = torch.optim.Adam(model.parameters(), settings.learning_rate), []
    random = Random(settings.seed)
    path, _ = choose_path(base, rows.ids, rows.longest, wanted=True)
    for step in range(1, settings.max_steps + 1):
        batch = random.choices(range(len(rows)), k=16)
        loss = path.summed_loss([each for n in batch for each in rows.sequences(n)]) / 16
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append({"step": step, "loss": loss.item()})
    model.save_pretrained(output / "model")
    (output / "model/README.md").unlink()
    (output / "history.json").write_text(json.dumps(history))
    for file, column in (("groups.npy", "group"), ("rows.npy", "id")):
        np.save(output / file, rows.examples[column])
    environment = environment_of(execution.runtime)
    return SOME_STATS.but(loss=loss.item(), dtype=settings.model.dtype, environment=environment)
