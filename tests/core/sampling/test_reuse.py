"""Only new samples are graded and read, and the result is that of doing all of them."""

import shutil
from collections import Counter
from random import Random

import pytest

from sft_core.data import file_rows
from sft_core.sampling.rows import AnswerFinder
from sft_core.store.outputs import MANIFEST
from tests.support.rows import write_jsonl
from tests.support.solvers import sums


@pytest.fixture
def calls(monkeypatch):
    """How many samples have been graded, and how many rows read."""
    calls = Counter()

    def counting(owner, name):
        function = getattr(owner, name)
        monkeypatch.setattr(owner, name, lambda *it: calls.update([name]) or function(*it))

    counting(AnswerFinder, "solution")
    counting(file_rows, "body_of")
    return calls


def results(project, **settings):
    inputs = project.steps(**settings)["grade"]
    graded, read = inputs.graded["own"], inputs.data.rows.path.parent
    files = (file for folder in (graded.folder, read) for file in sorted(folder.rglob("*")))
    kept = (
        file for file in files if file.is_file() and file.name not in (MANIFEST, "formulas.pickle")
    )
    return graded.figures, [(file.name, file.read_bytes()) for file in kept]


def from_nothing(project, **settings):
    for step in ("grade", "download"):
        shutil.rmtree(project.home.root / "outputs" / step)
    return results(project, **settings)


def test_with_more_problems_only_their_samples_are_graded_and_read(project, calls):
    write_jsonl(project.problems, problems := sums(300))
    results(project)
    calls.clear()
    write_jsonl(project.problems, [*problems[:150], *sums(3, 1000), *problems[150:]])
    found = results(project)

    assert calls["solution"] <= 3 * 4 + 8  # And the report's examples.
    assert calls["body_of"] <= 3 * 4 + file_rows.SAMPLE_ROWS
    assert found == from_nothing(project) and calls["body_of"] > 1000


@pytest.mark.parametrize("seed", range(4))
def test_whatever_changes_the_result_is_that_of_a_run_from_nothing(project, other_model, seed):
    random, problems = Random(seed), sums(120)
    models = [project.resolved().recipe.model.name, str(other_model)]
    settings = {
        "validation": {"slice_by": ["topic"]},
        "sample": {"keep": ("all", "right")[seed % 2]},
    }
    for night in range(3):
        for _ in range(4):
            problems.insert(random.randrange(100), sums(1, random.randrange(1000, 9000))[0])
            del problems[random.randrange(100)]
            random.choice(problems)["answer"] += "1"
            random.choice(problems)["topic"] = "another"
        write_jsonl(project.problems, problems)
        settings["sample"]["models"] = models[: 1 + (night >= seed // 2)][:: (-1) ** night]
        found = results(project, **settings)

        assert not night or found == from_nothing(project, **settings)
