"""What steps ask of a model's replicas: to score, generate, merge or run a benchmark.

Each has a job, whose `run` is called in a replica's process, and functions for the step's side,
which need no torch. Cached work builds its job from the settings in its key, its inputs, and
`how`, which cannot change the result. It sees nothing else.
"""

import logging
import shutil
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple, Self

import numpy as np
import pandas as pd
from pydantic import JsonValue
from tokenizers import Tokenizer

from sft_core.base.digests import digest_of
from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.settings.validation import BenchmarkSettings
from sft_core.data.reuse import Reuse
from sft_core.host.child import ChildDied, call_in_child
from sft_core.inference.interface import Prompt, Sampling, TaskPin
from sft_core.inference.replicas import ModelJob, Replicas
from sft_core.model.spec import ModelSpec, Numerics, PathName, Runtime
from sft_core.operations.progress import Meter
from sft_core.store import Do, Part, Stats, Work
from sft_core.store.models import Model
from sft_core.store.outputs import MANIFEST, KeyParts, Manifest, same_but_for_rows
from sft_core.store.samples import BANK, Sample, SampleBank, opened_bank
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.token_rows import TokenRows, Tokens

if TYPE_CHECKING:
    from sft_core.inference.engine import Engine

log = logging.getLogger(__name__)

# Raise one when the same inputs and settings would give another result.
SCORE_VERSION, MERGE_VERSION, BENCHMARK_VERSION = "1", "2", "2"
SCORES, RESULTS = "scores.parquet", "results.json"
_FINGERPRINTS = "fingerprints.npy"

# Rows and prompts go to an engine in parts, so that a million are never in memory at once.
_TOKENS_AT_ONCE = 1 << 20
_PROMPTS_FOR_A_DEVICE = 2048
_SECONDS_BETWEEN_REPORTS = 20


class Executor(NamedTuple):
    """What a cached job runs on. None of this changes its result, so none of it is in a key."""

    replicas: Replicas
    runtime: Runtime
    tokenizer: Path
    """The one that made the job's ids, or that is an input of the job too."""

    def spec(self, numerics: Numerics, weights: Path, adapter: Path | None = None) -> ModelSpec:
        return ModelSpec(
            numerics=numerics,
            runtime=self.runtime,
            weights=weights,
            adapter=adapter,
            tokenizer=self.tokenizer,
        )

    @classmethod
    def of(cls, replicas: Replicas, spec: ModelSpec) -> Self:
        return cls(replicas, spec.runtime, spec.tokenizer)


class ScoreSettings(Frozen):
    """All that scores depend on, besides the model's weights and the rows."""

    model: Numerics
    max_rows: int | None = None
    examples: str | None = None
    """A digest of the places of the rows to score, if `max_rows` does not pick them."""
    verdicts: Literal["float32"] | None = None
    """Set for a half-precision model, whose verdicts the first release scored in that precision."""
    plain: Literal[True] | None = None
    """Use transformers' own forward pass, as someone who downloads the model will."""

    @classmethod
    def of(cls, numerics: Numerics, max_rows: int | None = None) -> Self:
        is_half = numerics.dtype != "float32"
        return cls(model=numerics, max_rows=max_rows, verdicts="float32" if is_half else None)


class ScoreStats(Stats):
    path: PathName
    plain_because: str | None
    rows: int
    reused: int = 0
    """Those of the rows that the model had scored before."""


def score_work(
    settings: ScoreSettings, model: Model, rows: Part, executor: Executor, name: str = "the model"
) -> Work:
    """Its output has the table of `score`. `name` is what progress messages call the model."""
    inputs, how = {"rows": rows, **model.parts}, {"executor": executor, "name": name}
    close = executor.replicas.close
    work = Work("score", SCORE_VERSION, _save_scores, settings, inputs, how, close)
    return replace(work, builds_on=_is_same_model, is_inference=True)


def reference_work(
    numerics: Numerics,
    parts: Mapping[str, Part],
    rows: Part,
    examples: list[int],
    executor: Executor,
) -> Work:
    """The scores that DPO needs of its reference, which has these `parts`, on some pairs."""
    settings = ScoreSettings.of(numerics).but(examples=digest_of(examples))
    how = {"executor": executor, "name": "the reference", "places": examples}
    inputs, close = {"rows": rows, **parts}, executor.replicas.close
    work = Work("reference", SCORE_VERSION, _save_scores, settings, inputs, how, close)
    return replace(work, builds_on=_is_same_model, is_inference=True)


def _is_same_model(earlier: KeyParts, now: KeyParts) -> bool:
    picking = {"max_rows": None, "examples": None}
    return same_but_for_rows(*(key.but(settings=key.settings | picking) for key in (earlier, now)))


def _save_scores(
    settings: ScoreSettings,
    output: Path,
    rows: Path,
    executor: Executor,
    name: str,
    earlier: Sequence[Path],
    places: Sequence[int] = (),
    **weights: Path,
) -> ScoreStats:
    """The model scores only the examples that no earlier output has."""
    tokens = TokenRows(rows)
    examples = np.array(places) if places else tokens.stable_sample(settings.max_rows)
    reuse = Reuse(tokens.fingerprints(examples), earlier, _FINGERPRINTS)
    keys = pd.DataFrame(tokens.examples[examples])[["id", "group", "label"]]
    tables, reused = [], int((~reuse.is_new).sum())
    for index, found, positions in reuse.by_output():
        stored = pd.read_parquet(earlier[index] / SCORES).iloc[positions].set_axis(found)
        tables.append(stored.assign(**keys.iloc[found]))
        stats = ScoreStats.model_validate(Manifest.load(earlier[index] / MANIFEST).figures)
    if reused:
        log.info(f"Scoring {name}: {reused:,} of {len(keys):,} rows were scored before")
    if reuse.is_new.any():
        model, new = executor.spec(settings.model, **weights), examples[reuse.is_new].tolist()
        job = ScoreJob(model=model, work=output.parent, settings=settings, rows=rows, name=name)
        scores, stats = score(executor.replicas, job.but(examples=tuple(new)))
        places = pd.Index(examples).get_indexer(scores.pop("example"))
        tables.append(scores.reset_index().set_axis(places))
    table = pd.concat(tables).sort_values(["group", "id"])
    table.to_parquet(output / SCORES, index=False)
    reuse.save(output, table.index.to_numpy())
    return stats.but(rows=len(table), reused=reused)


def score(
    replicas: Replicas, job: "ScoreJob", max_replicas: int | None = None
) -> tuple[pd.DataFrame, ScoreStats]:
    """A table with a row for each example, by id, and how it was computed.

    Its columns are `group`, `label`, `loss`, `tokens`, `bytes`, in `choices` the log-likelihood of
    each choice, and in `example` its place among the rows.
    """
    shutil.rmtree(job.shares, ignore_errors=True)
    job.shares.mkdir()
    first, *_ = replicas.run(job, max_replicas)
    scores = pd.concat(map(pd.read_parquet, job.shares.iterdir())).sort_values(["group", "id"])
    return scores.set_index("id"), first.but(rows=len(scores))


class _ToScore(NamedTuple):
    number: int
    has_label: bool
    own: list[Tokens]
    choices: list[Tokens]


class ScoreJob(ModelJob):
    """Each example's loss and, in the same pass, the likelihood of its choices."""

    work: Path
    settings: ScoreSettings
    rows: Path
    name: str = "the model"
    examples: tuple[int, ...] | None = None
    """By default, as many as the settings allow."""

    @property
    def shares(self) -> Path:
        """The folder in which each replica leaves its part of the table."""
        return self.work / "shares"

    def run(self, engine: "Engine") -> ScoreStats:
        rows, tokenizer = TokenRows(self.rows), load_tokenizer(self.model.tokenizer)
        examples = self.examples or rows.stable_sample(self.settings.max_rows)
        ours = np.array_split(examples, self.replicas)[self.replica]
        engine.check_vocabulary(rows.ids)
        because = None if self.settings.plain else engine.plain_because(rows.ids, rows.longest)
        plain = bool(self.settings.plain or because)
        on_batch = None if self.replica else _ScoringProgress(self.name, len(ours)).add
        tables = []
        for part in _in_parts(rows, ours.tolist()):
            asked = [each.own + each.choices for each in part]
            losses = engine.losses(asked, part[0].has_label, plain, on_batch)
            tables.append(_table_of(rows, part, losses.by_row, tokenizer))
        if tables:
            pd.concat(tables, ignore_index=True).to_parquet(self.shares / f"{self.replica}.parquet")
        return ScoreStats(path="plain" if plain else "tree", plain_because=because, rows=len(ours))


def _in_parts(rows: TokenRows, numbers: list[int]) -> Iterator[list[_ToScore]]:
    """Examples with a label are kept apart from those without, as only they need float32."""
    part: list[_ToScore] = []
    tokens = 0
    for number in numbers:
        has_label = bool(rows.examples["label"][number] >= 0)
        example = _ToScore(number, has_label, rows.sequences(number), rows.choices(number))
        if part and (tokens > _TOKENS_AT_ONCE or has_label != part[0].has_label):
            yield part
            part, tokens = [], 0
        part.append(example)
        tokens += sum(len(each.ids) for each in example.own + example.choices)
    if part:
        yield part


def _table_of(
    rows: TokenRows, part: list[_ToScore], losses: list[np.ndarray], tokenizer: Tokenizer
) -> pd.DataFrame:
    scores = []
    for (*_, own, _), sums in zip(part, losses, strict=True):
        targets = [sequence.ids[sequence.targets].tolist() for sequence in own]
        # Without special tokens, whose spelling differs from one tokenizer to the next.
        size = sum(len(tokenizer.decode(ids).encode()) for ids in targets)
        loss, choices = sum(sums[: len(own)].tolist()), -sums[len(own) :]
        scores.append((loss, sum(map(len, targets)), max(1, size), choices))
    numbers = [each.number for each in part]
    known = pd.DataFrame(rows.examples[numbers])[["id", "group", "label"]].assign(example=numbers)
    return known.join(pd.DataFrame(scores, columns=["loss", "tokens", "bytes", "choices"]))


class _ScoringProgress:
    """Logs now and then, and at the end only if it has logged before."""

    def __init__(self, name: str, total: int) -> None:
        self._name, self._total, self._done = name, total, 0
        self._started = self._reported = time.monotonic()

    def add(self, rows: int) -> None:
        self._done += rows
        is_last = self._done == self._total and self._reported > self._started
        if is_last or time.monotonic() - self._reported > _SECONDS_BETWEEN_REPORTS:
            log.info("Scoring %s: %.0f%%", self._name, 100 * self._done / self._total)
            self._reported = time.monotonic()


class Goal(Frozen):
    """What progress messages measure against."""

    what: str
    samples: int
    offset: int = 0
    """Added to the size of the bank, it gives how many of those samples are done."""

    def meter(self) -> Meter:
        return Meter(self.what, self.samples)


class GenerationJob(ModelJob):
    """Each sample goes into a `SampleBank` as soon as it ends, and is never made again."""

    work: Path
    sampling: Sampling
    bank: Path | None = None
    """By default, a file in the work folder."""
    goal: Goal = Goal(what="Generating", samples=0)
    prompts: tuple[Prompt, ...] = ()
    """`generate` fills this in."""

    @property
    def bank_file(self) -> Path:
        return self.bank or self.work / BANK

    def run(self, engine: "Engine") -> None:
        by_length = sorted(self.prompts, key=lambda prompt: len(prompt.ids))
        meter = self.goal.meter()
        with opened_bank(self.bank_file) as bank:

            def save(samples: list[Sample]) -> None:
                bank.add(samples)
                if self.replica == 0:
                    meter.update(len(bank) + self.goal.offset)

            engine.generate(by_length[self.replica :: self.replicas], self.sampling, save)


def generate(replicas: Replicas, job: GenerationJob, prompts: Iterable[Prompt]) -> None:
    """Add the samples that the job's bank lacks."""
    with opened_bank(job.bank_file) as bank:
        wanted = unfinished(job, bank, prompts)
        while part := tuple(islice(wanted, _PROMPTS_FOR_A_DEVICE * job.model.runtime.processes)):
            replicas.run(job.but(prompts=part), max_replicas=len(part))


def complete(replicas: Replicas, job: GenerationJob, prompts: Sequence[list[int]]) -> list[Sample]:
    """One sample for each list of ids."""
    job = job.but(goal=job.goal.but(samples=len(prompts)))
    generate(replicas, job, (Prompt(key=key, ids=ids) for key, ids in enumerate(prompts)))
    with opened_bank(job.bank_file) as bank:
        return [bank.first(key, 1)[0] for key in range(len(prompts))]


def unfinished(job: GenerationJob, bank: SampleBank, prompts: Iterable[Prompt]) -> Iterator[Prompt]:
    """The prompts with the samples that are yet to be made. If a prompt fills the model's whole
    context, its samples are stored at once, as cut off."""
    profile = Profile.read(job.model.tokenizer)
    for prompt in prompts:
        if not (numbers := bank.missing(prompt.key, prompt.numbers)):
            continue
        if job.sampling.room_after(prompt, profile) > 0:
            yield prompt.but(numbers=numbers)
        else:
            bank.add(Sample(prompt.key, number, "", 0, cut_off=True) for number in numbers)


class MergeStats(Stats):
    logit_difference: float
    """How much merging changed the logits, as a share of their size."""


def merged(replicas: Replicas, model: Model, spec: ModelSpec, do: Do) -> Part:
    """A folder with a config and the model's whole weights, but no tokenizer."""
    if not model.is_adapter:
        return model.parts["weights"]
    numerics = spec.numerics.but(quantize=None)  # Four bits would round the update away.
    how = {"executor": Executor.of(replicas, spec)}
    work = Work("merge", MERGE_VERSION, _merge, numerics, model.parts, how, replicas.close)
    return do(work).part("model")


def _merge(settings: Numerics, output: Path, executor: Executor, **weights: Path) -> MergeStats:
    model = executor.spec(settings, **weights)
    job = _MergeJob(model=model, work=output.parent, output=output / "model")
    return executor.replicas.run(job, max_replicas=1)[0]


class _MergeJob(ModelJob):
    output: Path

    def run(self, engine: "Engine") -> MergeStats:
        return MergeStats(logit_difference=engine.merge(self.output))


class BenchmarkKey(Frozen):
    """All that a benchmark's results depend on, besides the model's weights and tokenizer."""

    model: Numerics
    task: str
    """The digest of its `TaskPin`."""
    settings: dict[str, JsonValue]
    """Those of `BenchmarkSettings`, without the task's name."""
    template_options: dict[str, JsonValue]

    @classmethod
    def of(
        cls,
        numerics: Numerics,
        settings: BenchmarkSettings,
        pin: TaskPin,
        template_options: dict[str, JsonValue],
    ) -> Self:
        return cls(
            model=numerics,
            task=pin.digest,
            settings=settings.model_dump(mode="json", exclude={"task"}),
            template_options=template_options if settings.chat_template else {},
        )


class BenchmarkNames(NamedTuple):
    task: str
    """Where `lm-eval` finds it. What is there has to have the digest that is in the key."""
    benchmark: str
    model: str
    """What messages call them."""


class BenchmarkStats(Stats, extra="allow"):
    """Its fields are the task's own metrics, each with its value."""


def pin_tasks(benchmarks: dict[str, BenchmarkSettings]) -> dict[str, TaskPin]:
    """Fetch each task's data. The harness is loaded in a child, as it imports torch."""
    try:
        return call_in_child("sft_core.inference.harness:pin_tasks", benchmarks)
    except ChildDied as death:  # Trying again for minutes, as for a host that is down, is no use.
        raise Failure(f"validation.benchmarks: lm-eval cannot load the tasks. {death}") from None


def benchmark_work(
    key: BenchmarkKey, model: Model, executor: Executor, names: BenchmarkNames
) -> Work:
    """Runs a task of EleutherAI's `lm-eval`. Its output has the `Results`."""
    inputs = {"tokenizer": model.tokenizer, **model.parts}
    how, close = {"executor": executor, "names": names}, executor.replicas.close
    return Work(
        "benchmark", BENCHMARK_VERSION, _benchmark, key, inputs, how, close, is_inference=True
    )


def _benchmark(
    key: BenchmarkKey,
    output: Path,
    tokenizer: Path,
    executor: Executor,
    names: BenchmarkNames,
    **weights: Path,
) -> BenchmarkStats:
    model = executor.spec(key.model, **weights).but(tokenizer=tokenizer)
    job = _BenchmarkJob(model=model, work=output.parent, key=key, names=names, output=output)
    return executor.replicas.run(job, max_replicas=1)[0]


class _BenchmarkJob(ModelJob):
    key: BenchmarkKey
    names: BenchmarkNames
    output: Path

    def run(self, engine: "Engine") -> BenchmarkStats:
        from sft_core.inference.harness import run_benchmark  # lm-eval is optional.

        key, (task, name, who) = self.key, self.names
        settings = BenchmarkSettings.model_validate({"task": task, **key.settings})
        results = run_benchmark(
            engine.model, self.model, settings, key.task, key.template_options, name, who
        )
        results.save(self.output / RESULTS)
        return BenchmarkStats(**{metric: each.value for metric, each in results.measures.items()})
