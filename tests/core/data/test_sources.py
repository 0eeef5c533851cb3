import json

import datasets
import pandas as pd
import pytest

from sft_core.base.errors import BadInput
from sft_core.config.settings import DataSettings
from sft_core.data.download import download
from sft_core.data.pinning import pin_sources
from sft_core.data.source import Source
from sft_core.data.tables import SPLITS, read_rows
from tests.support.commands import User
from tests.support.rows import write_jsonl


def pair(text):
    return {"prompt": text, "response": "r"}


def prompts(output, pins=None, **settings):
    data = DataSettings(**settings)
    (output := output / ".output").mkdir()
    download(Source.of(data, pins or pin_sources(data)), output)
    return [
        [
            json.loads(row.body)["messages"][0]["content"]
            for row in read_rows(output / f"rows/{side}.parquet")
        ]
        for side in SPLITS
    ]


@pytest.fixture
def folder(tmp_path):
    for name in (
        "b.jsonl",
        "a.jsonl",
        "deep/c.jsonl",
        "validation.jsonl",
        "test.jsonl",
        ".hidden.jsonl",
    ):
        write_jsonl(tmp_path / name, [pair(name.partition(".j")[0])])
    (tmp_path / "README.md").write_text("Not data.")
    return tmp_path


@pytest.mark.parametrize(
    ("path", "splits", "expected"),
    [
        ("{}/a.jsonl", {}, [["a"], []]),
        ("{}/test.jsonl", {}, [["test"], []]),
        ("{}", {}, [["a", "b", "deep/c"], ["validation"]]),
        ("{}", {"validation": "test"}, [["a", "b", "deep/c"], ["test"]]),
        ("{}/?.jsonl", {}, [["a", "b"], []]),
        ("{}/?.jsonl", {"validation": "{}/b.jsonl"}, [["a"], ["b"]]),
        ("file://{}/**/c.*", {}, [["deep/c"], []]),
        ("{0}/b.jsonl {0}/deep", {}, [["b", "deep/c"], []]),
    ],
)
def test_files_folders_globs_urls_and_lists(folder, path, splits, expected):
    splits = {side: value.format(folder) for side, value in splits.items()}

    assert prompts(folder, path=path.format(folder).split(), splits=splits) == expected


def test_a_file_and_a_glob_over_http(folder, web):
    web.files = {name: (folder / name).read_bytes() for name in ("a.jsonl", "b.jsonl")}

    assert prompts(folder, path=web.signed("a.jsonl")) == [["a"], []]
    assert prompts(folder / "deep", path=f"{web.origin}/public/*.jsonl") == [["a", "b"], []]


def test_a_dataset_saved_by_datasets(tmp_path):
    splits = {name: datasets.Dataset.from_list([pair(name)]) for name in ("train", "held")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    datasets.load_from_disk(tmp_path / "saved")["train"].map(lambda row: row)  # leaves a cache file

    assert prompts(tmp_path, path=str(tmp_path / "saved"), splits={"validation": "held"}) == [
        ["train"],
        ["held"],
    ]
    assert prompts(tmp_path / "saved", path=str(tmp_path / "saved/held")) == [["held"], []]


def test_a_missing_split_lists_those_found(folder):
    with pytest.raises(
        BadInput,
        match=r"data.splits.validation is 'dev', but .* has the splits train, test, validation",
    ):
        prompts(folder, path=str(folder), splits={"validation": "dev"})


def test_a_pinned_file_is_read_as_it_was_though_it_has_grown(folder):
    pins = pin_sources(DataSettings(path=str(folder / "a.jsonl")))
    write_jsonl(folder / "a.jsonl", [pair("a"), pair("later")])
    assert prompts(folder, pins, path="unused") == [["a"], []]

    write_jsonl(folder / "a.jsonl", [pair("z")])
    with pytest.raises(BadInput, match="was changed"):
        prompts(folder / "deep", pins, path="unused")


CARD = b"""---
configs:
- config_name: easy
  data_files: [{split: train, path: "easy/train-*"}, {split: test, path: "easy/test-*"}]
- config_name: hard
  data_files: [{split: train, path: "hard/*.csv"}]
---
"""


def test_a_hub_dataset_with_its_config_splits_and_revision(tmp_path, model_folder, own_hub):
    def parquet(text):
        return pd.DataFrame([pair(text)]).to_parquet()

    def preview(*assignments, data="owner/rows"):
        command = ("preview", "chat", "--model", model_folder(None), "--data", data, "--json")
        options = [part for each in assignments for part in ("--set", f"data.{each}")]
        lines = User(tmp_path).in_process(*command, *options).splitlines()
        return [json.loads(line)["text"] for line in lines]

    files = {
        "README.md": CARD,
        "easy/train-0.parquet": parquet("old"),
        "easy/test-0.parquet": parquet("held"),
        "hard/a.csv": b"prompt,response\nNA,007\n",
    }
    first = own_hub.put("datasets", "owner/rows", files).sha()
    own_hub.put("datasets", "owner/rows", {"easy/train-0.parquet": parquet("new")})

    assert preview("config=easy", "splits.validation=test") == ["<s>newr</s>", "<s>heldr</s>"]
    assert preview("config=easy", f"revision='{first}'") == ["<s>oldr</s>"]
    with pytest.raises(BadInput, match=r"\['easy', 'hard'\]"):
        preview()
    with pytest.raises(BadInput, match=r"data\.revision"):
        preview("revision=gone")
    with pytest.raises(BadInput, match="owner/none is not a local path"):
        preview(data="owner/none")
