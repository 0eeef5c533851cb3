"""No command replaces a file that it did not write, or writes where data is read."""

from datetime import UTC, datetime
from pathlib import Path

import pytest

from sft_core.base.errors import BadInput
from sft_core.commands.init import write_recipe
from sft_core.config.recipe import Request, resolve
from sft_core.data.pinning import pin_sources
from sft_core.pipeline.destinations import Destination
from sft_core.store import Home
from sft_core.store.runs import RunRecord
from tests.support.rows import graded, write_jsonl

LOCATIONS = [
    "data", "data/*.jsonl", "data/**/*.jsonl", "data/**", "d*a", "d*/*/*.jsonl", "data/a.jsonl",
    "file://{}/data", "file://{}/data/**/*.jsonl", "local://{}/data/*", "links", "links/*.jsonl",
    "links/*/*.jsonl", "alias", "alias/*.jsonl", "odd [1]", "simplecache::file://{}/data/*.jsonl",
]  # fmt: skip
NEW_FILES = [
    "new.jsonl", "data/new.jsonl", "data/new.csv", "data/new.yaml",
    "data/may/new.jsonl", "data/june/new.jsonl", "alias/new.jsonl", "links/new.jsonl",
    "links/may/new.jsonl", "odd [1]/new.jsonl", "data/../new.jsonl", "data.jsonl",
]  # fmt: skip


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "home"))
    for name in ("data/a.jsonl", "data/may/b.jsonl", "odd [1]/c.jsonl"):
        write_jsonl(tmp_path / name, graded(2))
    (tmp_path / "links").mkdir()
    for link, target in {"links/a.jsonl": "data/a.jsonl", "links/may": "data/may"}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    (tmp_path / "data/circle.txt").symlink_to("circle.txt")
    (tmp_path / "alias").symlink_to("data")
    monkeypatch.chdir(tmp_path)


def recipe_with(**overrides):
    return resolve(Request(recipe="cot-verify", overrides=overrides)).recipe


def is_refused(name, *recipes):
    try:
        Destination(Path(name), "--rows").check(recipes)
    except BadInput as error:
        return "is where data is read from" in str(error)
    return False


@pytest.mark.parametrize("location", LOCATIONS)
def test_a_new_file_is_refused_if_and_only_if_the_recipe_would_then_read_it(tmp_path, location):
    recipe = recipe_with(data={"path": location.format(tmp_path)})
    before = len(pin_sources(recipe.data))

    for file in map(Path, NEW_FILES):
        refused = is_refused(file, recipe)
        file.parent.mkdir(exist_ok=True)
        file.write_text("{}")
        assert refused == (len(pin_sources(recipe.data)) > before), file
        file.unlink()


@pytest.mark.parametrize(
    "settings",
    [
        {"data": {"sources": {"a": "other.jsonl", "b": "data"}}},
        {"data": {"path": "other.jsonl", "splits": {"validation": "data/*.jsonl"}}},
        {"data": {"sources": {"a": {"path": "a.csv", "splits": {"validation": "data/"}}}}},
        {"validation": {"sets": {"hard": "data"}}},
        {"validation": {"reasoning": "data"}},
    ],
)
def test_every_source_of_a_recipe_counts(settings):
    assert is_refused("data/new.jsonl", recipe_with(**settings))


def test_the_data_of_another_recipe_counts_for_as_long_as_that_reads_it():
    for run, path in enumerate(("data", "links/a.jsonl", "data/**.jsonl")):
        settings = recipe_with(data={"path": path}).model_dump(mode="json")
        record = RunRecord(id=str(run), recipe="other", started=datetime.now(UTC))
        record.but(state="completed", settings=settings).store(Home.default())

        assert is_refused("data/new.jsonl") == (path == "data")


def test_only_a_file_that_is_empty_or_as_sft_wrote_it_is_replaced():
    def write(name, text):
        Destination(Path(name), "--rows").write(text)

    (own := Path("own.jsonl")).touch(0o600)
    Path("link.jsonl").symlink_to(own)
    write(own, "first")
    write("link.jsonl", "second")
    assert (own.read_text(), own.stat().st_mode & 0o777) == ("second", 0o600)

    Path("copy.jsonl").write_text("second")
    own.write_text("second, with a note")
    for name in ("own.jsonl", "copy.jsonl", "data/a.jsonl", "links/a.jsonl", "data"):
        with pytest.raises(BadInput, match="exists, and is left as it is"):
            write(name, "third")
    assert own.read_text() == "second, with a note"


def test_a_first_recipe_may_lie_beside_its_data_unless_it_would_be_read():
    def init(files, out):
        return write_recipe([files], Path(out), False, "utf-8", None)

    for files, out in (("data/*", "data/mine.yaml"), ("data", "data/recipes/mine.json")):
        with pytest.raises(BadInput, match=r"--out: .* is where data is read from"):
            init(files, out)
    assert init("data", "data/mine.yaml").exists()
