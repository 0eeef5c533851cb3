"""`StoredInference`: a model's answers to held-out rows, made of cached work.

An objective that writes before it judges is validated by the very `answer` that serves its callers.
What it asks of the model is stored, so a later night writes and scores only for new rows.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np
import pandas as pd

from sft_core.base.digests import digest_of, source_version
from sft_core.base.frozen import Frozen
from sft_core.data.example import Example
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.jobs import (
    SCORES,
    Executor,
    GenerationJob,
    Goal,
    ScoreSettings,
    generate,
    score_work,
)
from sft_core.inference.replicas import Replicas
from sft_core.model.spec import ModelSpec, Numerics
from sft_core.objectives.base import EncodedQuery, Generated
from sft_core.store import Do, Figures, Part, Stats, Work
from sft_core.store.models import Model
from sft_core.store.outputs import KeyParts
from sft_core.store.samples import Sample, opened_bank
from sft_core.text.encoding import Encoded, Encoder, Masked, TokenizeSettings
from sft_core.text.token_rows import TokenRows, TokenWriter

# Raise it when the same prompts and settings would give other texts.
_VERSION, _WRITTEN = "1", "written.parquet"
_NO_EXAMPLE = Example(kind="text", group="")


class WritingSettings(Frozen):
    model: Numerics
    sampling: Sampling
    count: int
    prompts: str
    """Their digest."""


class WritingStats(Stats):
    samples: int
    written: int
    """Those of them that no earlier output had."""


class _Choices(Frozen):
    digest: str


class StoredInference:
    """The objective's `Inference`, in validation. `name` is what progress messages call it."""

    def __init__(
        self, model: Model, spec: ModelSpec, replicas: Replicas, do: Do, name: str
    ) -> None:
        self._model, self._numerics, self._do, self._name = model, spec.numerics, do, name
        self._executor = Executor.of(replicas, spec)

    def generate(
        self, queries: Sequence[EncodedQuery], count: int = 1, temperature: float = 0
    ) -> list[Generated]:
        """All queries must have one limit."""
        [limit] = {each.max_new_tokens for each in queries}
        assert limit
        prompts = [Prompt.of(each.prompt, count) for each in queries]
        settings = WritingSettings(
            model=self._numerics,
            sampling=Sampling(max_tokens=limit, temperature=temperature),
            count=count,
            prompts=digest_of([each.key for each in prompts]),
        )
        inputs = {"tokenizer": self._model.tokenizer, **self._model.parts}
        how = {"executor": self._executor, "prompts": prompts, "name": self._name}
        work = Work("write", _VERSION, _write, settings, inputs, how, self._executor.replicas.close)
        output = self._do(replace(work, builds_on=_writes_alike, is_inference=True))
        return [Generated(it.text, it.tokens, it.cut_off) for it in _written(output.folder)]

    def choosing(self, query: EncodedQuery, texts: Sequence[str]) -> EncodedQuery | None:
        return self._encoder.choosing(query, texts)

    def log_likelihoods(self, queries: Sequence[EncodedQuery]) -> list[np.ndarray]:
        if not queries:
            return []
        asked = _Choices(digest=digest_of([(each.prompt, each.choices) for each in queries]))
        version = source_version(("evaluation/answering.py", "text/token_rows.py"), ())
        rows = self._do(Work("choices", version, _save_choices, asked, how={"queries": queries}))
        settings, name = ScoreSettings.of(self._numerics), f"the verdicts of {self._name}"
        work = score_work(settings, self._model, rows.part("rows"), self._executor, name)
        return pd.read_parquet(self._do(work).folder / SCORES).sort_values("id").choices.tolist()

    def prepare_to_score(self) -> None:
        return

    @cached_property
    def _encoder(self) -> Encoder:
        return Encoder(TokenizeSettings.of(self._model.recipe.data), self._model.tokenizer.path)


def queries_of(tokens: Part, ids: pd.Index) -> list[EncodedQuery]:
    """For the rows with these ids, the prompt before the first answer."""
    rows = TokenRows(tokens.path)
    firsts = (rows.sequences(at)[0] for at in pd.Index(rows.examples["id"]).get_indexer(ids))
    return [EncodedQuery(_NO_EXAMPLE, own[: targets[0]].tolist(), []) for own, targets in firsts]


def _writes_alike(earlier: KeyParts, now: KeyParts) -> bool:
    asked = {"prompts": None, "count": None}
    return earlier.inputs == now.inputs and earlier.settings | asked == now.settings | asked


def _write(
    settings: WritingSettings,
    output: Path,
    tokenizer: Path,
    executor: Executor,
    prompts: Sequence[Prompt],
    name: str,
    earlier: Sequence[Path],
    **weights: Path,
) -> WritingStats:
    spec = executor.spec(settings.model, **weights).but(tokenizer=tokenizer)
    job = GenerationJob(model=spec, work=output.parent, sampling=settings.sampling)
    distinct = {each.key: each for each in prompts}
    with opened_bank(job.bank_file) as bank:  # It outlasts an attempt that fails.
        bank.add(it for folder in earlier for it in _written(folder) if it.prompt in distinct)
        missing = sum(len(bank.missing(each.key, each.numbers)) for each in distinct.values())
        goal = Goal(what=f"Writing with {name}", samples=missing, offset=-len(bank))
        generate(executor.replicas, job.but(goal=goal), distinct.values())
        samples = [it for each in prompts for it in bank.first(each.key, settings.count)]
    pd.DataFrame(samples).to_parquet(output / _WRITTEN)
    return WritingStats(samples=len(samples), written=missing)


def _written(folder: Path) -> list[Sample]:
    return [Sample(**each) for each in pd.read_parquet(folder / _WRITTEN).to_dict("records")]


def _save_choices(_settings: _Choices, output: Path, queries: Sequence[EncodedQuery]) -> Figures:
    """As held-out rows, each with its place for its id."""
    with TokenWriter(output / "rows", with_choices=True) as writer:
        for place, query in enumerate(queries):
            own = Masked.continuing(query.prompt, query.choices[0])
            writer.add(place, 0, 0, Encoded([own], len(query.prompt), query.choices, False))
    return {"rows": len(queries)}
