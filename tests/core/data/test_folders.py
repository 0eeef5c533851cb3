"""Folders of data, as tools and people really lay them out."""

import os
import shlex
from pathlib import Path

import pytest
from datasets.data_files import get_data_patterns

from sft_core.base.errors import BadInput
from sft_core.config.recipe import parse_assignments
from sft_core.config.settings import DataSettings
from sft_core.data.pinning import FilePin, pin_sources
from sft_core.data.row_stats import check_rejected
from sft_core.pipeline import pins
from sft_core.store.home import Home
from tests.support.pipeline import Prepared, previewed, recipe_of
from tests.support.rows import graded, write_jsonl


def sides(folder, **settings):
    found = pin_sources(DataSettings(path=str(folder), **settings))
    return {str(Path(pin.location).relative_to(folder)): pin.side for pin in found}


def lay_out(folder, *names):
    for name in names:
        write_jsonl(folder / name, graded(1))
    return folder


def test_shard_names_give_splits_as_in_datasets(tmp_path):
    train, test = (f"data/{split}_sft-00000-of-00001.jsonl" for split in ("train", "test"))
    lay_out(tmp_path, train, test)

    assert set(get_data_patterns(str(tmp_path))) == {"train_sft", "test_sft"}
    assert sides(tmp_path) == {train: "train"}
    assert sides(tmp_path, splits={"validation": "test_sft"}) == {train: "train", test: "holdout"}


def test_shards_of_no_split_are_all_trained(tmp_path):
    names = ["a-00000-of-00001.jsonl", "b.jsonl", "train_more-00000-of-00001.jsonl"]
    lay_out(tmp_path, *names, "test_sft-00000-of-00001.jsonl")

    assert sides(tmp_path) == dict.fromkeys(names, "train")


def test_a_linked_folder_is_read_a_circle_once_and_a_dead_link_is_named(tmp_path):
    data = lay_out(tmp_path / "data", "a.jsonl")
    (data / "validation").symlink_to(lay_out(tmp_path / "elsewhere", "b.jsonl"))
    (data / "again").symlink_to(data)
    assert sides(data) == {"a.jsonl": "train", "validation/b.jsonl": "holdout"}

    (tmp_path / "elsewhere").rename(tmp_path / "gone")
    with pytest.raises(BadInput, match=r"validation is a link to .*elsewhere, which is missing"):
        sides(data)


def test_a_name_that_is_not_utf8_is_shown(tmp_path):
    lay_out(tmp_path, name := os.fsdecode(b"caf\xe9.jsonl"))

    for data in (tmp_path, tmp_path / name):
        with pytest.raises(BadInput, match=r"caf\\xe9\.jsonl is not UTF-8"):
            pin_sources(recipe_of("chat", "base", data).data)


def test_the_options_that_leave_out_a_sidecar_keep_the_splits(home, model_folder, tmp_path):
    lay_out(tmp_path, "train.jsonl", "val.jsonl")
    (tmp_path / "stats.json").write_text('{"kept": 2, "dropped": 0}')
    with pytest.raises(BadInput, match=r"stats\.json is among the data files") as caught:
        previewed(home, recipe_of("cot-verify", model_folder(), tmp_path))
    _, pattern, _, assignment = shlex.split(str(caught.value).partition("leave it out: ")[2])
    recipe = recipe_of("cot-verify", model_folder(), pattern, **parse_assignments([assignment]))

    assert "data.columns" not in str(caught.value)
    assert [(Path(pin.location).name, pin.side) for pin in pin_sources(recipe.data)] == [
        ("train.jsonl", "train"),
        ("val.jsonl", "holdout"),
    ]


def test_one_bad_row_in_a_small_file_fails_no_run_of_many_files(home, model_folder, tmp_path):
    write_jsonl(tmp_path / "large.jsonl", graded(200))
    write_jsonl(tmp_path / "small.jsonl", [*graded(1, 500), {"question": "Alone"}])
    prepared = Prepared(
        home, recipe_of("cot-verify", model_folder(), tmp_path, data={"holdout": 0.3})
    )

    check_rejected(prepared.outputs, 0.05)
    with pytest.raises(BadInput, match=r"1 of the 3 rows of .*small\.jsonl"):
        check_rejected(prepared.outputs, 0)


def test_nights_that_each_add_a_file_share_the_list_of_the_others(model_folder, tmp_path):
    home = Home(tmp_path / "home")
    first = pins.pin(recipe_of("chat", model_folder(), "demo:conversations"))
    files = [
        FilePin(location=f"/data/{number}.jsonl", size=number, digest="0" * 32, side="train")
        for number in range(5000)
    ]
    sizes = []
    for night in range(11):
        files.insert(400 * night, files[0].but(location=f"/data/new-{night}.jsonl"))
        tonight, file = first.but(data=tuple(files)), home.runs / str(night) / pins.PINS
        tonight.store(home, file)
        sizes.append(sum(each.stat().st_size for each in home.root.rglob("*.json")))
        assert pins.Pins.stored(home, file) == tonight

    assert sizes[-1] - sizes[0] < sizes[0]
    assert len(tonight.data_revisions) == 31


def test_a_wildcard_passes_through_a_link_and_not_through_a_hidden_folder(tmp_path):
    data = lay_out(tmp_path / "data", "may/a.jsonl", ".ipynb_checkpoints/a-checkpoint.jsonl")
    (data / "june").symlink_to(lay_out(tmp_path / "elsewhere", "b.jsonl"))

    def names(path):
        return [Path(pin.location).name for pin in pin_sources(DataSettings(path=path))]

    assert names(f"{data}/*/*.jsonl") == names(f"file://{data}") == ["b.jsonl", "a.jsonl"]
    assert names(f"{data}/**/a*.jsonl") == ["a.jsonl"]
    assert names(f"{data}/.ipynb_checkpoints/*.jsonl") == ["a-checkpoint.jsonl"]


def test_what_sft_stores_is_never_read_as_data(tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "store"))
    lay_out(tmp_path, "a.jsonl", "store/outputs/download/key/rejected.jsonl")

    for path in (str(tmp_path), f"{tmp_path}/**/*.jsonl"):
        [pin] = pin_sources(DataSettings(path=path))
        assert pin.location == str(tmp_path / "a.jsonl")
    with pytest.raises(BadInput, match="is SFT_HOME"):
        sides(tmp_path / "store")


def test_a_file_that_is_named_for_testing_is_not_trained_on_unasked(tmp_path):
    twins = lay_out(tmp_path / "a", *(f"GSM_{it}.jsonl" for it in ("train", "val", "test")))
    assert sides(twins) == {"GSM_train.jsonl": "train", "GSM_val.jsonl": "holdout"}

    unclear = lay_out(tmp_path / "b", "unit_test_tasks.jsonl", "latest.jsonl")
    assert set(sides(unclear).values()) == {"train"}
    with pytest.raises(BadInput, match=r"unit_test_tasks\.jsonl lies beside training files"):
        sides(lay_out(unclear, "train.jsonl"))
