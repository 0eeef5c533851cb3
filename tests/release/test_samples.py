"""The samples of the second release are used again, but only for the model that wrote them."""

import json

import pytest

from sft_core.config.recipe import Request, parse_assignments, resolve
from sft_core.data.problems import QUESTIONS
from sft_core.evaluation import solving
from sft_core.evaluation.scoring import Evaluator
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.pipeline.steps.sample import solvers_of
from sft_core.sampling import solver
from sft_core.store.gc import collect_garbage
from sft_core.store.home import Home
from tests.release.releases import SECOND
from tests.support.pipeline import Prepared


@pytest.fixture
def folder(tmp_path):
    return SECOND.unpack(tmp_path)


def resolved(folder, recipe, *assignments):
    return resolve(Request(recipe=recipe, overrides=parse_assignments(list(assignments))), folder)


def steps_of(folder, recipe, *assignments):
    home = Home(folder / "home")
    return LazySteps(home, resolved(folder, recipe, *assignments), lambda work: work.do(home))


def stored(steps):
    [(source, problems)] = steps["download"].to_solve.items()
    key = steps.recipe.data.sample_key(source)
    [own] = solvers_of(steps.home, steps.recipe, steps["pin"], key, steps.do)
    return sum(map(len, own.stored(problems.folder / QUESTIONS)))


def add_a_stop_token(folder):
    tokens = json.loads((folder / "generator/tokenizer.json").read_bytes())["added_tokens"]
    config = {"eos_token_id": [each["id"] for each in tokens]}
    (folder / "generator/generation_config.json").write_text(json.dumps(config))


def test_a_bank_is_kept_unless_its_generator_has_other_stop_tokens_since(folder):
    assert stored(steps_of(folder, "sampler.yaml")) > 0
    add_a_stop_token(folder)
    assert stored(steps_of(folder, "sampler.yaml")) == 0


def test_a_bank_remembers_its_stop_tokens_when_the_rest_of_the_store_is_gone(folder):
    steps_of(folder, "sampler.yaml")["sample"]
    (folder / "home/outputs").rename(folder / "deleted")
    collect_garbage(Home(folder / "home"))

    assert stored(steps_of(folder, "sampler.yaml")) > 0
    add_a_stop_token(folder)
    assert stored(steps_of(folder, "sampler.yaml")) == 0


def test_a_bank_that_an_endpoint_filled_stays_the_endpoints(folder):
    assert stored(steps_of(folder, "misgraded.yaml", "data.sample.endpoint=http://unused")) == 240
    assert stored(steps_of(folder, "misgraded.yaml")) == 0


def test_the_solutions_of_a_validation_are_not_made_again(folder, monkeypatch):
    monkeypatch.setattr(solver, "generate", None)
    prepared = Prepared(Home(folder / "home"), resolved(folder, "mix.yaml").recipe, weights=True)
    evaluator = Evaluator(prepared.home, prepared.recipe, prepared.do)
    found = solving.solve(evaluator, prepared.inputs.problems, prepared.base, "the base")

    assert found.mean_tokens.mean() == SECOND.said["mix"]["metrics"]["reasoning.base_mean_tokens"]
