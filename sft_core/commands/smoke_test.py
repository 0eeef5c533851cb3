"""`sft doctor --train`: a smoke test that trains, resumes, scores and generates on this host.

It has the recipe's model in shape only: the weights and the rows are random. Its stages call the
pipeline's own code, and cache nothing. Each turns what it measures into checks that pass, warn or
fail, and the report holds all else that a bug report needs.
"""

import json
import logging
import math
import platform
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import mkdtemp
from typing import Any

import numpy as np
import pandas as pd

from sft_core.base.digests import file_digest, installed_versions
from sft_core.base.errors import Failure, explained
from sft_core.base.frozen import Frozen
from sft_core.commands.doctor import Check, examine
from sft_core.config.layers import merge
from sft_core.config.recipe import Request
from sft_core.config.settings import Recipe
from sft_core.config.settings.model import Precision
from sft_core.data.tables import NO_LABEL
from sft_core.host.fork_server import forking_from
from sft_core.host.hardware import cores, driver_version, gpus, host_memory, visible_gpus_env
from sft_core.host.processes import last_lines
from sft_core.host.workers import Worker, run_workers
from sft_core.inference.interface import Sampling
from sft_core.inference.jobs import (
    SCORES,
    GenerationJob,
    ScoreJob,
    ScoreSettings,
    ScoreStats,
    complete,
    score,
)
from sft_core.inference.replicas import Replicas
from sft_core.memory.forecast import Forecast, LongestRow, gigabytes
from sft_core.memory.memory_profile import MemoryProfile, profile_work
from sft_core.model.files import config_files, pin_model
from sft_core.model.spec import ModelSpec, numerics_for, runtime_for
from sft_core.objectives import reads_pairs
from sft_core.pipeline.preflight import check_machine
from sft_core.pipeline.preloading import fork_server
from sft_core.pipeline.tracks import resolve_in
from sft_core.store import Figures, Home
from sft_core.store.models import ModelPin
from sft_core.store.outputs import FAILED_LOGS
from sft_core.text.encoding import Encoded, Masked
from sft_core.text.token_rows import TokenWriter
from sft_core.training import launcher
from sft_core.training.batching import BatchSchedule
from sft_core.training.job import execution_for, forecast_for, longest_allowed, settings_for
from sft_core.training.stats import TrainingStats, history_of

log = logging.getLogger(__name__)

TOKENS = 256
"""How many different ids the rows use."""
LOW_LOSS_SCALE: dict[str, Any] = {"fp16": {"initial_scale_power": 8}}
"""For DeepSpeed. From its usual loss scale, float16 would skip all of a few steps."""

_STEPS, _SAVED_AT, _PLAIN_STEPS = 6, 4, 2
_HELD_OUT, _NEW_TOKENS = 16, 16
# The rows imitate graded solutions: four share each question, and each ends in a short verdict.
_GROUP, _USUAL_LENGTH, _VERDICT = 4, 256, 8

_FOR_A_GPU = {"hidden_size": 896, "num_attention_heads": 14, "num_hidden_layers": 24}
_FOR_A_GPU |= {"intermediate_size": 4864, "vocab_size": 151_936, "max_position_embeddings": 4096}
_FOR_A_CPU = {"hidden_size": 128, "num_attention_heads": 4, "num_hidden_layers": 2}
_FOR_A_CPU |= {"intermediate_size": 512, "vocab_size": 4096, "max_position_embeddings": 512}

# How far a step's loss or gradient norm may differ by rounding alone.
_ROUNDING: dict[Precision, float] = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2}
# How far memory use may exceed the estimate: about the share of a small GPU that is kept free.
_ESTIMATE_TOLERANCE = 0.1
_REPORT_IT = "Please report this, with the output of `sft doctor --train --json`."

_LIBRARIES = ("sft", "torch", "transformers", "trl", "peft", "accelerate", "deepspeed")
_KERNELS = ("bitsandbytes", "flash-attn", "liger-kernel", "triton")


class SmokeTestReport(Frozen):
    checks: tuple[Check, ...]
    settings: dict[str, Any]
    """The recipe's `model`, `lora` and `train`. Its data settings are left out."""
    figures: Figures
    host: dict[str, Any]
    versions: dict[str, str]
    logs: tuple[str, ...]
    """The last lines of each worker that failed."""


class StepTiming(Frozen):
    """A training step's point in the history, as the report shows it."""

    loss: float
    grad_norm: float
    tokens: int
    seconds: float
    """`tokens` and `seconds` are totals since the start of the training."""


class TrainingResult(Frozen):
    figures: TrainingStats
    steps: tuple[StepTiming, ...]


class RandomModelJob(Frozen):
    """For the worker in random_model.py."""

    files: list[Path]
    """The config, and the model's own code if it has any."""
    dtype: Precision
    trust_remote_code: bool
    weights: Path
    tokenizer: Path


def run_smoke_test(home: Home, request: Request, on_small_model: bool) -> SmokeTestReport:
    """With `on_small_model`, a small built-in config replaces the model."""
    with _scratch(home) as folder, forking_from(fork_server()) as server:
        server.start()  # The workers are forks, as in a run.
        if on_small_model:
            config = write_small_config(folder / "config", for_gpu=bool(gpus()))
            request = request.but(model=str(config))
        recipe = resolve_in(home, request).recipe
        test = _SmokeTest(home, recipe, folder)
        return SmokeTestReport(
            checks=(*examine(home), *test.checks()),
            settings=recipe.model_dump(mode="json", include={"model", "lora", "train"}),
            figures=test.figures,
            host=this_machine(),
            versions=library_versions(),
            logs=tuple(last_lines(file, 40) for file in _failed_logs(folder)),
        )


class _SmokeTest:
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
        work = profile_work(self._home, self._recipe, self._model)
        profile = MemoryProfile.of(work.do(Home(self._folder)))
        self._longest = longest_allowed(self._recipe, profile)
        expected = forecast_for(self._home, self._recipe, self._model, profile, self._longest)
        self.figures["forecast"] = expected.model_dump(mode="json")
        return [_check_fit(expected)]

    def _training(self) -> list[Check]:
        self._write_materials()
        self._trained = trained = self._train(self._recipe, "fast")
        self.figures["training"] = trained.model_dump()
        # Timed from the end of the first step, which warms up, to just before the checkpoint.
        first, last = trained.steps[0], trained.steps[:_SAVED_AT][-1]
        rate = (last.tokens - first.tokens) / (last.seconds - first.seconds)
        self.figures["tokens_per_second"] = rate
        how = f"{trained.figures.dtype}, at ZeRO-{self._recipe.train.zero_stage}"
        if gpus() and trained.figures.fused_by:
            because = trained.figures.no_liger_because
            how += f", without Liger's kernels: {because}" if because else ", with Liger's kernels"
        return [
            Check(name="training", status="ok", found=f"{rate:,.0f} tokens a second in {how}"),
            check_memory(trained, is_gpu=bool(gpus())),
        ]

    def _resume(self) -> list[Check]:
        before = self._digests()
        resumed = self._train(self._recipe, "fast")
        self.figures["resume"] = resumed.model_dump()
        is_same = before == self._digests()
        return [check_resume(self._trained, resumed, _SAVED_AT, is_same, self._in_tf32)]

    def _fast_path(self) -> list[Check]:
        if because := self._trained.figures.plain_because:
            return [Check(name="fast path", status="warning", found=f"not used: {because}")]
        changes = {"share_prefixes": False, "max_steps": _PLAIN_STEPS, "save_steps": None}
        plain = self._train(self._recipe.but(train=self._recipe.train.but(**changes)), "plain")
        self.figures["plain"] = plain.model_dump()
        return [check_fast_path(self._trained, plain, self._in_tf32)]

    def _scoring(self) -> list[Check]:
        started = time.monotonic()
        _, found = self._score(self._spec(), self._inputs["holdout"])
        self.figures["scoring"] = found.as_figures() | {
            "seconds": round(time.monotonic() - started, 1)
        }
        said = f"{found.rows} rows on the {found.path} path"
        return [Check(name="scoring", status="ok", found=said)]

    def _generation(self) -> list[Check]:
        job = GenerationJob(
            model=self._spec(),
            work=self._folder,
            sampling=Sampling(max_tokens=_NEW_TOKENS, temperature=1),
        )
        prompts = [list(range(1, length)) for length in (4, 9, 16, 25)]
        started = time.monotonic()
        with Replicas() as replicas:
            tokens = sum(each.tokens for each in complete(replicas, job, prompts))
        seconds = round(time.monotonic() - started, 1)
        self.figures["generation"] = {"tokens": tokens, "seconds": seconds}
        said = f"{tokens} tokens for {len(prompts)} prompts"
        return [Check(name="generation", status="ok", found=said)]

    def _write_materials(self) -> None:
        train = self._recipe.train
        job = RandomModelJob(
            files=config_files(self._model, self._recipe.model.trust_remote_code),
            dtype=numerics_for(self._recipe).dtype,
            trust_remote_code=self._recipe.model.trust_remote_code,
            weights=self._weights,
            tokenizer=self._tokenizer,
        )
        worker = Worker(["-m", "sft_core.commands.random_model"], job, visible_gpus_env([]))
        run_workers([worker], self._folder / "random")
        rows, holdout = self._folder / "rows", self._folder / "holdout"
        has_pairs = reads_pairs(self._recipe)
        _write_training_rows(rows, self._longest, train.batch_size, train.seed, has_pairs)
        _write_rows(holdout, _HELD_OUT, self._longest, -1, with_choices=True, has_pairs=has_pairs)
        self._inputs = {it: self._folder / it for it in ("rows", "holdout", "weights", "tokenizer")}
        if has_pairs:
            self._inputs["reference"] = self._folder / SCORES
            untrained = self._spec().but(weights=self._weights, adapter=None)
            self._score(untrained, rows)[0].reset_index().to_parquet(self._inputs["reference"])

    def _score(self, spec: ModelSpec, rows: Path) -> tuple[pd.DataFrame, ScoreStats]:
        settings = ScoreSettings.of(spec.numerics)
        with Replicas() as replicas:
            return score(
                replicas, ScoreJob(model=spec, work=self._folder, settings=settings, rows=rows)
            )

    def _train(self, recipe: Recipe, name: str) -> TrainingResult:
        return train_in(self._folder / name, self._home, recipe, self._model, self._inputs)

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
    folder: Path, home: Home, recipe: Recipe, model: ModelPin, inputs: dict[str, Any]
) -> TrainingResult:
    """Train, and cache nothing. A second training in the folder resumes from the checkpoint."""
    shutil.rmtree(output := folder / "output", ignore_errors=True)
    output.mkdir(parents=True)
    execution = execution_for(home, recipe, model)
    stats = launcher.train(settings_for(recipe, inputs["weights"]), output, execution, **inputs)
    points = (point for point in history_of(output) if point.loss is not None)
    steps = (StepTiming.model_validate(point, from_attributes=True) for point in points)
    return TrainingResult(figures=stats, steps=tuple(steps))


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


def _check_fit(expected: Forecast) -> Check:
    found = (
        f"{gigabytes(expected.bytes)} of {gigabytes(expected.usable)} on {expected.processes} × "
        f"{expected.device.name}, with a row of {expected.row.tokens:,} tokens"
    )
    if expected.verdict in ("fits", "unknown"):
        return Check(name="fit", status="ok", found=found)
    if expected.verdict == "tight":
        return Check(name="fit", status="warning", found=found, remedy=expected.advice)
    return Check(name="fit", status="failed", found=expected.shortfall, remedy=expected.advice)


def check_memory(trained: TrainingResult, is_gpu: bool) -> Check:
    measured, estimated = (
        trained.figures.measured_memory_bytes,
        trained.figures.estimated_memory_bytes,
    )
    found = f"{measured / 1e9:.2f} GB measured, {estimated / 1e9:.2f} GB estimated"
    if not is_gpu:
        found += ". On a CPU the measure is the growth of the whole process"
    elif measured > (1 + _ESTIMATE_TOLERANCE) * estimated:
        remedy = f"A run may have to fall back to smaller micro-batches. {_REPORT_IT}"
        return Check(name="memory", status="warning", found=found, remedy=remedy)
    return Check(name="memory", status="ok", found=found)


def check_fast_path(fast: TrainingResult, plain: TrainingResult, in_tf32: bool = False) -> Check:
    difference, agrees = _compared(fast, plain, in_tf32)
    found = f"losses and gradient norms are within {difference:.2g} of the plain path's"
    if agrees:
        return Check(name="fast path", status="ok", found=found)
    found = f"losses or gradient norms differ from the plain path's by {difference:.1%}"
    remedy = f"Set train.share_prefixes=false. {_REPORT_IT}"
    return Check(name="fast path", status="failed", found=found, remedy=remedy)


def check_resume(
    whole: TrainingResult,
    resumed: TrainingResult,
    step: int,
    same_bytes: bool,
    in_tf32: bool = False,
) -> Check:
    difference, agrees = _compared(whole, resumed, in_tf32)
    if resumed.figures.resumed_from != step:
        found = f"the checkpoint of step {step} was not used"
    elif not agrees:
        found = f"losses or gradient norms differ by {difference:.1%} after the checkpoint"
    else:
        how = "the same weights" if same_bytes else f"losses within {difference:.2g}"
        return Check(name="resume", status="ok", found=f"from step {step}, to {how}")
    return Check(name="resume", status="failed", found=found, remedy=_REPORT_IT)


def _compared(first: TrainingResult, second: TrainingResult, in_tf32: bool) -> tuple[float, bool]:
    """The largest relative difference in the steps that both took, and whether it is rounding."""
    differences = [
        # A step that overflowed float16 has an infinite norm.
        0.0 if ours == theirs else abs(ours - theirs) / max(abs(theirs), 1e-12)
        for one, other in zip(first.steps, second.steps, strict=False)
        for ours, theirs in ((one.loss, other.loss), (one.grad_norm, other.grad_norm))
    ]
    largest = math.inf if any(map(math.isnan, differences)) else max(differences)
    # TF32 has as many digits as float16.
    allowed = max(_ROUNDING[first.figures.dtype], _ROUNDING["float16"] if in_tf32 else 0)
    return largest, largest <= allowed


def write_small_config(folder: Path, for_gpu: bool) -> Path:
    """Write the config to use without a recipe, so no network is needed. For a GPU it is a 0.6B."""
    config = {"model_type": "qwen2", "num_key_value_heads": 2}
    config |= _FOR_A_GPU if for_gpu else _FOR_A_CPU
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _write_training_rows(
    folder: Path, longest: LongestRow, batch_size: int, seed: int, has_pairs: bool
) -> None:
    """Write one epoch of `_STEPS` steps. The last step has the longest row that is allowed."""
    groups = np.arange(_STEPS * batch_size, dtype=np.uint64) // _GROUP
    long_one = BatchSchedule(groups, batch_size, seed).examples(_STEPS - 1)[0]
    _write_rows(folder, len(groups), longest, long_one, with_choices=False, has_pairs=has_pairs)


def _write_rows(
    folder: Path,
    count: int,
    longest: LongestRow,
    long_one: int,
    with_choices: bool,
    has_pairs: bool,
) -> None:
    """Write rows of random tokens. The one at index `long_one` is as long as `longest`, which
    for a pair is both of its answers."""
    longest = longest.but(tokens=longest.tokens // (1 + has_pairs))
    usual = min(_USUAL_LENGTH, longest.tokens)
    lengths = np.random.RandomState(0).randint(usual // 2 + 1, usual + 1, count).tolist()
    lengths[long_one] = longest.tokens
    random, shared = np.random.RandomState(0), usual // 4
    with TokenWriter(folder, with_choices) as writer:
        for number, length in enumerate(lengths):
            question = np.random.RandomState(number // _GROUP + 1).randint(1, TOKENS, shared)
            ids = [*question.tolist(), *random.randint(1, TOKENS, length - shared).tolist()]
            start = max(1, length - max(_VERDICT, round(length * longest.labelled)))
            encoded = Encoded([Masked(ids, [(start, length)])], start, [[1], [2]], was_cut=False)
            if has_pairs:
                other = Masked(ids[:start] + ids[start:][::-1], [(start, length)])
                encoded = encoded._replace(choices=[], rejected=[other])
            writer.add(number, number // _GROUP, NO_LABEL if has_pairs else number % 2, encoded)


@contextmanager
def _scratch(home: Home) -> Iterator[Path]:
    """A temporary folder in SFT_HOME, which all nodes see. Failed workers' logs outlast it."""
    home.work("").mkdir(parents=True, exist_ok=True)
    folder = Path(mkdtemp(prefix="rehearsal-", dir=home.work("")))  # `sft gc` knows this name.
    try:
        yield folder
    finally:
        logs = {file: file.read_bytes() for file in _failed_logs(folder)}
        shutil.rmtree(folder, ignore_errors=True)
        for file, content in logs.items():
            file.parent.mkdir(parents=True, exist_ok=True)
            file.write_bytes(content)


def _failed_logs(folder: Path) -> list[Path]:
    return sorted(folder.glob(f"**/{FAILED_LOGS}/*.log"))


def this_machine() -> dict[str, Any]:
    reported = ("index", "name", "memory", "capability")
    return {
        "system": platform.platform(),
        "python": platform.python_version(),
        "cores": cores(),
        "memory": host_memory(),
        "driver": driver_version(),
        "gpus": [{key: getattr(gpu, key) for key in reported} for gpu in gpus()],
    }


def library_versions() -> dict[str, str]:
    return installed_versions(*_LIBRARIES, *_KERNELS)
