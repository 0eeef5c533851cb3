"""`sft reproduce`. `tests/flows/test_pipeline.py` has it with the real launcher."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import sft
from sft_core.experiments import reproduce
from sft_core.model.distance import distance
from sft_core.store.runs import find_run
from tests.support.lab import Lab
from tests.support.rows import graded, write_jsonl


@pytest.fixture
def lab(tmp_path, model_folder, monkeypatch):
    monkeypatch.setattr(reproduce, "call_in_child", lambda _, *folders: distance(*folders))
    with Lab(tmp_path, model_folder(), graded(40), train={"max_steps": 3}) as lab:
        yield lab


def test_it_trains_on_the_runs_own_settings_and_data_and_leaves_nothing(lab):
    run = lab.run(train={"seed": 5})
    lab.recipe.unlink()
    write_jsonl(lab.data, graded(60))  # The file has grown.
    before = set(lab.home.root.glob("outputs/*/*"))
    found = sft.reproduce(run)

    assert (found.identical, found.distance, found.same_tokens) == (True, None, True)
    assert (found.settings, found.environment, found.altered) == ((), (), False)
    assert set(lab.home.root.glob("outputs/*/*")) == before
    assert not list(lab.home.root.glob("work/*"))


def test_a_planted_difference_is_measured_and_what_else_differs_is_named(lab):
    record = find_run(lab.home, lab.run())
    tensors = load_file(file := record.model / "adapter_model.safetensors")
    tensors[min(tensors)][0, 0] += 0.25
    save_file(tensors, file)
    train, *others = record.steps
    figures = train.figures | {"environment": train.figures["environment"] | {"torch": "1.0"}}
    record.but(steps=(train.but(figures=figures), *others)).store(lab.home)
    found = sft.reproduce(record.id)
    norm = np.linalg.norm(np.concatenate([each.ravel() for each in tensors.values()]))

    assert (found.identical, found.altered, found.distance.differing) == (False, True, 1)
    assert (found.distance.largest, found.distance.relative) == pytest.approx(
        (0.25, 0.25 / norm), rel=1e-4
    )
    assert [(each.key, each.first) for each in found.environment] == [("torch", "1.0")]


def test_another_setting_may_be_tried_but_not_other_data(lab):
    run = lab.run()
    found = sft.reproduce(run, overrides={"data.max_rows": 20})

    assert (found.identical, found.same_tokens) == (False, False)
    assert [each.key for each in found.settings] == ["data.max_rows"]
    with pytest.raises(sft.BadInput, match="max_length"):
        sft.reproduce(run, overrides={"data.max_length": 3})
    with pytest.raises(sft.BadInput, match="the run's own data"):
        sft.reproduce(run, overrides={"data.path": "other.jsonl"})


def test_each_file_that_is_gone_or_changed_is_named(lab):
    files = [write_jsonl(lab.folder / f"{n}.jsonl", graded(10, start=100 * n)) for n in (1, 2, 3)]
    run = lab.run(data={"path": list(map(str, files))})
    files[0].unlink()
    write_jsonl(files[2], graded(10, start=700))
    with pytest.raises(sft.BadInput) as error:
        sft.reproduce(run)

    assert str(error.value).splitlines()[1:] == [f"  gone: {files[0]}", f"  changed: {files[2]}"]


def test_a_collected_run_is_refused_unless_a_champion_has_its_model(lab):
    promoted, other = lab.run(promote=True), lab.run(train={"seed": 1})
    shutil.rmtree(lab.home.root / "outputs/train")

    assert sft.reproduce(promoted).identical
    with pytest.raises(sft.Failure, match=r"is missing.*`sft gc`"):
        sft.reproduce(other)
