"""The stages of `sft doctor --train`. They call the pipeline's own code, and cache nothing."""

import json
import logging
import shutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from sft_core.base.digests import file_digest
from sft_core.base.errors import Failure, explained
from sft_core.commands.doctor import Check
from sft_core.commands.rehearsal import findings, materials
from sft_core.commands.rehearsal.findings import Step, Training
from sft_core.config.layers import merge
from sft_core.config.settings import Recipe
from sft_core.host.hardware import gpus, visible_gpus_env
from sft_core.host.workers import Worker, run_workers
from sft_core.inference.generation import GenerationJob, Sampling, complete
from sft_core.inference.pool import EnginePool
from sft_core.inference.scoring import ScoreJob, score
from sft_core.memory.survey import Survey, survey
from sft_core.model.files import config_files, pin_model
from sft_core.model.spec import ModelSpec, numerics_for, runtime_for
from sft_core.pipeline.preflight import check_machine
from sft_core.store import Figures, Home
from sft_core.store.models import ModelPin
from sft_core.training import launcher
from sft_core.training.job import execution_for, settings_for
from sft_core.training.memory_plan import forecast_for, longest_allowed

log = logging.getLogger(__name__)

LOW_LOSS_SCALE: dict[str, Any] = {"fp16": {"initial_scale_power": 8}}
"""For DeepSpeed. From its usual loss scale, float16 would skip all of a few steps."""

_STEPS, _SAVED_AT, _PLAIN_STEPS = 6, 4, 2
_HELD_OUT, _NEW_TOKENS = 16, 16


class Rehearsal:
    def __init__(self, home: Home, recipe: Recipe, folder: Path) -> None:
        self._home, self._recipe, self._folder = home, recipe, folder
        self._weights, self._tokenizer = folder / "weights", folder / "tokenizer"
        self._in_tf32 = bool(gpus() and recipe.train.extra.get("tf32"))
        self.figures: Figures = {}
        """What was measured, by stage."""

    def checks(self) -> Iterator[Check]:
        """Run the stages in order. An error ends them, since each needs the ones before it."""
        stages: dict[str, Callable[[], list[Check]]] = {
            "fit": self._fit,
            "training": self._training,
            "resume": self._resume,
            "fast path": self._fast_path,
            "scoring": self._scoring,
            "generation": self._generation,
        }
        for name, stage in stages.items():
            log.info("Checking: %s", name)
            try:
                found = stage()
            except (Failure, OSError) as error:
                yield Check(name=name, status="failed", found=str(explained(error)))
                return
            yield from found
            if name == "fit" and found[0].status == "failed":
                return

    def _fit(self) -> list[Check]:
        check_machine(self._recipe)
        self._model = pin_model(self._recipe.model)
        self._recipe = _shortened(self._recipe, self._home)
        surveyed = survey(self._home, self._recipe, self._model).do(Home(self._folder))
        found = Survey(**surveyed.figures)
        self._longest = longest_allowed(self._recipe, found)
        expected = forecast_for(self._home, self._recipe, self._model, found, self._longest)
        self.figures["forecast"] = expected.model_dump(mode="json")
        return [findings.fit(expected)]

    def _training(self) -> list[Check]:
        self._write_materials()
        self._trained = trained = self._train(self._recipe, "fast")
        self.figures["training"] = trained.model_dump()
        # Timed from the end of the first step, which warms up, to just before the checkpoint.
        first, last = trained.steps[0], trained.steps[:_SAVED_AT][-1]
        rate = (last.tokens - first.tokens) / (last.seconds - first.seconds)
        self.figures["tokens_per_second"] = rate
        how = f"{trained.figures['dtype']}, at ZeRO-{self._recipe.train.zero_stage}"
        if gpus() and trained.figures["fused_by"]:
            because = trained.figures["no_liger_because"]
            how += f", without Liger's kernels: {because}" if because else ", with Liger's kernels"
        return [
            Check(name="training", status="ok", found=f"{rate:,.0f} tokens a second in {how}"),
            findings.memory(trained, is_gpu=bool(gpus())),
        ]

    def _resume(self) -> list[Check]:
        before = self._digests()
        resumed = self._train(self._recipe, "fast")
        self.figures["resume"] = resumed.model_dump()
        is_same = before == self._digests()
        return [findings.resume(self._trained, resumed, _SAVED_AT, is_same, self._in_tf32)]

    def _fast_path(self) -> list[Check]:
        if because := self._trained.figures["plain_because"]:
            return [Check(name="fast path", status="warning", found=f"not used: {because}")]
        changes = {"share_prefixes": False, "max_steps": _PLAIN_STEPS, "save_steps": None}
        plain = self._train(self._recipe.but(train=self._recipe.train.but(**changes)), "plain")
        self.figures["plain"] = plain.model_dump()
        return [findings.fast_path(self._trained, plain, self._in_tf32)]

    def _scoring(self) -> list[Check]:
        job = ScoreJob(model=self._spec(), work=self._folder, rows=self._folder / "holdout")
        started = time.monotonic()
        with EnginePool() as engines:
            _, found = score(engines, job)
        self.figures["scoring"] = found | {"seconds": round(time.monotonic() - started, 1)}
        said = f"{found['rows']} rows on the {found['path']} path"
        return [Check(name="scoring", status="ok", found=said)]

    def _generation(self) -> list[Check]:
        job = GenerationJob(
            model=self._spec(),
            work=self._folder,
            sampling=Sampling(max_tokens=_NEW_TOKENS, temperature=1),
        )
        prompts = [list(range(1, length)) for length in (4, 9, 16, 25)]
        started = time.monotonic()
        with EnginePool() as engines:
            tokens = sum(each.tokens for each in complete(engines, job, prompts))
        seconds = round(time.monotonic() - started, 1)
        self.figures["generation"] = {"tokens": tokens, "seconds": seconds}
        said = f"{tokens} tokens for {len(prompts)} prompts"
        return [Check(name="generation", status="ok", found=said)]

    def _write_materials(self) -> None:
        train = self._recipe.train
        job = materials.RandomModelJob(
            files=config_files(self._model, self._recipe.model.trust_remote_code),
            dtype=numerics_for(self._recipe).dtype,
            trust_remote_code=self._recipe.model.trust_remote_code,
            weights=self._weights,
            tokenizer=self._tokenizer,
        )
        worker = Worker(["-m", f"{__package__}.random_model"], job, visible_gpus_env([]))
        run_workers([worker], self._folder / "random")
        rows, holdout = self._folder / "rows", self._folder / "holdout"
        materials.write_training_rows(rows, self._longest, _STEPS, train.batch_size, train.seed)
        materials.write_rows(holdout, _HELD_OUT, self._longest, long_one=-1, with_choices=True)

    def _train(self, recipe: Recipe, name: str) -> Training:
        inputs = {each: self._folder / each for each in ("rows", "holdout", "weights", "tokenizer")}
        return train_in(self._folder / name, self._home, recipe, self._model, inputs)

    def _digests(self) -> list[str]:
        files = self._folder.glob("fast/output/model/*.safetensors")
        return list(map(file_digest, sorted(files)))

    def _spec(self) -> ModelSpec:
        trained, is_lora = self._folder / "fast/output/model", self._recipe.lora.rank > 0
        return ModelSpec(
            numerics=numerics_for(self._recipe),
            runtime=runtime_for(self._home, self._recipe),
            weights=self._weights if is_lora else trained,
            adapter=trained if is_lora else None,
            tokenizer=self._tokenizer,
        )


def train_in(
    folder: Path, home: Home, recipe: Recipe, model: ModelPin, inputs: dict[str, Path]
) -> Training:
    """Train, and cache nothing. A second training in the folder resumes from the checkpoint."""
    shutil.rmtree(output := folder / "output", ignore_errors=True)
    output.mkdir(parents=True)
    execution = execution_for(home, recipe, model)
    figures = launcher.train(settings_for(recipe, inputs["weights"]), output, execution, **inputs)
    history = json.loads((output / "history.json").read_bytes())
    steps = (Step(**{key: e[key] for key in Step.model_fields}) for e in history if "loss" in e)
    return Training(figures=figures, steps=tuple(steps))


def _shortened(recipe: Recipe, home: Home) -> Recipe:
    """The recipe, cut to a few steps without dropout, so that two trainings can be compared."""
    runtime, train = runtime_for(home, recipe, training=True), recipe.train
    steady = {"lr_scheduler_type": "constant", "warmup_steps": 0, "logging_steps": 1}
    return recipe.but(
        lora=recipe.lora.but(dropout=0),
        train=train.but(
            max_steps=_STEPS,
            batch_size=min(train.batch_size, (32 if runtime.cuda else 4) * runtime.processes),
            learning_rate=1e-5,
            save_steps=_SAVED_AT,
            save_minutes=None,
            eval_steps=None,
            keep_best=False,
            report_to=(),
            extra=train.extra | steady,
            deepspeed=merge(train.deepspeed, LOW_LOSS_SCALE),
        ),
    )
