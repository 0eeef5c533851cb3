import inspect
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from transformers import AutoModelForCausalLM

from sft_core.config.settings.validation import BenchmarkSettings
from sft_core.evaluation.scoring import Evaluator
from sft_core.host.hardware import gpus
from sft_core.inference import jobs
from sft_core.inference.interface import TaskPin
from sft_core.inference.jobs import (
    BenchmarkKey,
    BenchmarkNames,
    Executor,
    ScoreJob,
    ScoreSettings,
    ScoreStats,
    benchmark_work,
    merged,
    score_work,
)
from sft_core.inference.replicas import ModelJob, Replicas
from sft_core.model.spec import ModelSpec
from sft_core.release.export import export_check_work
from sft_core.store import NOTHING, Home
from sft_core.text.token_rows import TokenRows
from tests.support.engines import engines_in_process
from tests.support.models import own_losses
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl
from tests.support.scores import metrics_of


def test_replicas_that_share_the_rows_give_each_rows_own_scores(home, model_folder, tmp_path):
    settings = {
        "model": {"dtype": "float32"},
        "data": {"holdout": 0.5},
        "train": {"processes": len(gpus()) or 2},
        "validation": {"max_rows": 21},
    }
    data = write_jsonl(tmp_path / "rows.jsonl", graded(40))
    prepared = Prepared(home, recipe_of("cot-verify", model_folder(), data, **settings), True)
    holdout, outputs = prepared.tokenize.part("holdout"), prepared.done
    with (evaluator := Evaluator(home, prepared.recipe, prepared.do)).replicas:
        scores = evaluator.scores(prepared.base, holdout)

    model, rows = AutoModelForCausalLM.from_pretrained(model_folder()), TokenRows(holdout.path)
    assert (outputs["score"].figures["path"], len(scores)) == ("tree", 21)
    for example in rows.stable_sample(21):
        got = scores.loc[rows.examples["id"][example]]
        with torch.no_grad():
            loss, *choices = (
                own_losses(model, each).sum().item()
                for each in rows.sequences(example) + rows.choices(example)
            )
        assert [got.loss, *-got.choices] == pytest.approx([loss, *choices], rel=1e-5)
        assert got.bytes == len(prepared.recipe.data.responses[got.label])


@pytest.fixture(scope="module")
def prepared(home, model_folder, tmp_path_factory):
    data = write_jsonl(tmp_path_factory.mktemp("rows") / "rows.jsonl", graded(20))
    settings = {"model": {"dtype": "float32"}, "data": {"holdout": 0.5}, "train": {"processes": 1}}
    return Prepared(home, recipe_of("cot-verify", model_folder(), data, **settings), True)


@pytest.fixture
def base(prepared):
    return ModelSpec.of(prepared.home, prepared.recipe, prepared.base)


def test_scores_do_not_depend_on_how_many_rows_are_in_memory(prepared, base, tmp_path, monkeypatch):
    rows, settings = prepared.tokenize.folder / "holdout", ScoreSettings.of(base.numerics)
    job = ScoreJob(model=base, work=tmp_path, settings=settings, rows=rows)
    with engines_in_process(), Replicas() as replicas:
        whole, stats = jobs.score(replicas, job)
        monkeypatch.setattr(jobs, "_TOKENS_AT_ONCE", 1)
        in_parts, _ = jobs.score(replicas, job)

    assert stats.as_figures() == {"path": "tree", "plain_because": None, "rows": len(whole)}
    assert (whole.index.dtype, whole.group.dtype) == ("uint64", "uint64")
    pd.testing.assert_frame_equal(in_parts.drop(columns="choices"), whole.drop(columns="choices"))
    assert np.stack(in_parts.choices) == pytest.approx(np.stack(whole.choices), rel=1e-5)


def scored(home, model, rows, folder, **settings):
    """The base model's scores of the held-out rows, and the figures of that work."""
    settings |= {"model": {"dtype": "float32"}, "train": {"processes": 1}}
    recipe = recipe_of("cot-verify", model, write_jsonl(folder / "rows.jsonl", rows), **settings)
    prepared = Prepared(home, recipe.but(data=recipe.data.but(holdout=0.5)), True)
    with engines_in_process(), (evaluator := Evaluator(home, recipe, prepared.do)).replicas:
        scores = evaluator.scores(prepared.base, prepared.tokenize.part("holdout"))
    return scores, ScoreStats.of(prepared.done["score"])


def test_a_model_scores_only_the_rows_that_it_has_not_scored(model_folder, tmp_path):
    home, model, rows = Home(tmp_path / "home"), model_folder(), graded(400)
    first, _ = scored(home, model, rows, tmp_path)
    rows = [*rows[:300], *graded(4, 1000), *rows[320:]]
    again, stats = scored(home, model, rows, tmp_path)
    fresh, _ = scored(Home(tmp_path / "fresh"), model, rows, tmp_path)

    assert 0 < stats.rows - stats.reused == len(fresh.index.difference(first.index)) <= 8
    pd.testing.assert_frame_equal(again.drop(columns="choices"), fresh.drop(columns="choices"))
    assert np.stack(again.choices) == pytest.approx(np.stack(fresh.choices), rel=1e-5)
    assert metrics_of(again.assign(question=0)) == pytest.approx(
        metrics_of(fresh.assign(question=0))
    )


def test_a_row_is_scored_again_if_the_model_gets_other_tokens_or_is_another(model_folder, tmp_path):
    home, model, rows = Home(tmp_path / "home"), model_folder(), graded(20)
    first, _ = scored(home, model, rows, tmp_path)
    flipped, stats = scored(home, model, [r | {"label": not r["label"]} for r in rows], tmp_path)
    others = [
        scored(home, model, rows, tmp_path, data={"train_on": "all"}),
        scored(home, model, rows, tmp_path, data={"responses": ["No", "Yes"]}),
        scored(home, model_folder(architecture="qwen2"), rows, tmp_path),
    ]
    fewer, of_fewer = scored(home, model, rows, tmp_path, validation={"max_rows": 5})

    assert flipped.index.equals(first.index) and (flipped.label != first.label).all()
    assert [each.reused for each in (stats, *(stats for _, stats in others))] == [0] * 4
    assert of_fewer.reused == 5 and fewer.loss.equals(first.loss[:5])


class CountLayers(ModelJob):
    def run(self, engine):
        return len(engine.model.model.layers)


def test_a_job_is_defined_where_it_is_needed(base):
    with engines_in_process(), Replicas() as replicas:
        assert replicas.run(CountLayers(model=base)) == [2]


class Tempered(ScoreSettings):
    temperature: float | None = None


def test_a_field_that_is_added_to_a_scoring_job_changes_its_key_and_reaches_the_engine(
    prepared, base, monkeypatch
):
    seen, run = [], ScoreJob.run
    monkeypatch.setattr(ScoreJob, "run", lambda job, it: seen.append(job.settings) or run(job, it))

    with engines_in_process(), Replicas() as replicas:
        inputs = prepared.base, prepared.tokenize.part("holdout"), Executor.of(replicas, base)
        before = score_work(ScoreSettings(model=base.numerics), *inputs)
        unset, hot, cold = (
            score_work(Tempered(model=base.numerics, temperature=it), *inputs)
            for it in (None, 2, 0.5)
        )
        hot.do(prepared.home)

    assert unset.key == before.key and len({before.key, hot.key, cold.key}) == 3
    assert seen == [Tempered(model=base.numerics, temperature=2)]


def cached_work(kind, prepared, spec, name):
    model, rows = prepared.base, prepared.tokenize.part("holdout")
    executor = Executor.of(Replicas(), spec)
    if kind == "score":
        return score_work(ScoreSettings.of(spec.numerics), model, rows, executor, name)
    if kind == "benchmark":
        pin = TaskPin(digest="d", metrics={})
        key = BenchmarkKey.of(spec.numerics, BenchmarkSettings(task=name), pin, {})
        return benchmark_work(key, model, executor, BenchmarkNames(name, name, name))
    if kind == "reload":
        return export_check_work(executor.replicas, model, spec, rows, rows)
    works = []
    merged(executor.replicas, model.but(trained=rows), spec, lambda it: works.append(it) or NOTHING)
    return works[0]


@pytest.mark.parametrize("kind", ["score", "benchmark", "merge", "reload"])
def test_cached_work_sees_only_its_key_and_what_it_runs_on(prepared, base, kind):
    work = cached_work(kind, prepared, base, "one name")
    elsewhere = base.but(runtime=base.runtime.but(micro_batch_size=3, share_prefixes=False))

    assert inspect.isfunction(work.function) and not work.function.__closure__
    assert work.how.keys() <= {"executor", "name", "names"}
    assert Executor._fields == ("replicas", "runtime", "tokenizer")
    assert cached_work(kind, prepared, elsewhere, "another").key == work.key

    class Extended(type(work.settings)):
        added: int = 1

    assert replace(work, settings=Extended(**dict(work.settings))).key != work.key
