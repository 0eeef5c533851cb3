"""`sft export` for transformers and PEFT, its folder, and `publish.to` as a folder."""

import json
import re
import shutil
import subprocess
import sys
from ast import literal_eval
from contextlib import chdir
from itertools import count

import pytest

import sft
from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve
from sft_core.pipeline.steps.pin import check_publishing
from sft_core.release.out_folder import OutFolder
from sft_core.release.shelf import Shelf
from sft_core.remote.storage import Storage
from sft_core.store import Home
from tests.support.commands import invoke

ROW = {"question": "What is 7 + 5?", "solution": "7 + 5 = 12. The answer is 12."}
OLD = {"config.json": b"old", "model.safetensors": b"old", "gone.txt": b"old"}
NEW = {"config.json": b"new", "model.safetensors": b"new", "more/tokenizer.json": b"new"}


def score(source, **options):
    return sft.predict(source, [ROW], **options)[0]["score"]


def held(folder):
    files = (each for each in folder.rglob("*") if each.is_file() and each.name != "sft-files.json")
    return {str(each.relative_to(folder)): each.read_bytes() for each in files}


class Killed(BaseException):
    pass


@pytest.fixture
def dying_at(monkeypatch):
    """Makes that write, counted from now, the last thing that the process does."""
    write = Storage.write

    def arm(fatal):
        numbers = count()

        def dying(storage, name, file):
            if next(numbers) == fatal:
                raise Killed
            write(storage, name, file)

        monkeypatch.setattr(Storage, "write", dying)

    return arm


def test_a_merged_folder_gives_our_scores_with_transformers_alone(
    new_stable, model_folder, tmp_path
):
    stable = new_stable(base=(base := shutil.copytree(model_folder(), tmp_path / "base")))
    stable.promote()
    ours, out = score(stable.file), tmp_path / "out"
    found = json.loads(invoke("export", stable.file, "--out", out, "--json").stdout)
    for folder in (base, stable.home.root):
        shutil.rmtree(folder)
    code = re.search(r"```python\n(.*?)```", (out / "README.md").read_text(), re.DOTALL)[1]
    alone = "import sys; sys.modules.update(peft=None, sft=None, sft_core=None)\n"
    printed = subprocess.check_output([sys.executable, "-c", alone + code], cwd=out, text=True)

    assert literal_eval(printed)["Yes"] == pytest.approx(ours, abs=1e-5)
    assert set(found["files"]) == {str(out / name) for name in held(out)}
    assert found["metrics"] == pytest.approx(found["reference"], abs=1e-3)
    assert found["reference"]["accuracy"] == stable.validation.metrics["accuracy"]
    assert not [name for name, content in held(out).items() if str(tmp_path).encode() in content]


def test_a_tag_or_an_unpromoted_run_is_exported_and_a_second_export_does_no_work(
    new_stable, tmp_path
):
    stable, out = new_stable(), tmp_path / "out"
    first, run = stable.promote().tag, stable.validate()
    stable.promote()

    sft.export(stable.file, out, format="adapter", tag="v1")
    assert score(out) == score(stable.file, tag=first) != score(stable.file)
    assert sft.export(stable.file, out, run=run).tag == f"run-{run[:8]}"
    assert score(out) == pytest.approx(score(stable.file, run=run), abs=1e-5)
    assert not list(out.glob("adapter_*"))

    def stamps():
        files = (*out.iterdir(), *stable.home.root.glob("outputs/*/*"))
        return {each: each.stat().st_mtime_ns for each in files}

    before = stamps()
    sft.export(stable.file, out, run=run)
    assert stamps() == before


def test_the_rows_of_its_run_measure_an_export_even_if_the_data_has_gone(new_stable, tmp_path):
    stable = new_stable()
    run = stable.promote().run
    stable.prepared["pin"].store(stable.home, stable.home.runs / run / "pins.json")
    (tmp_path / "rows.jsonl").unlink()

    found = sft.export(stable.file, tmp_path / "out")
    assert found.reference["loss"] == stable.validation.metrics["loss"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "Q8_0"}, "--quantize goes with --format gguf"),
        ({"format": "gguf", "quantize": "Q9"}, "--quantize takes one of F32, "),
        ({"format": "onnx"}, "--format takes adapter, merged or gguf"),
        ({"data": "."}, "is where data is read from"),
        ({}, "mine has no champion"),
    ],
)
def test_a_mistake_is_told_before_any_work(new_stable, tmp_path, options, message):
    with chdir(tmp_path), pytest.raises(BadInput, match=message):
        sft.export(new_stable().file, "out", **options)


@pytest.mark.parametrize(
    "theirs", ["notes.txt", "model.safetensors", ".hidden/x", "sft-files.json"]
)
def test_no_file_that_sft_did_not_write_is_replaced_or_deleted(tmp_path, theirs):
    (out := OutFolder("--out", str(tmp_path / "out"))).write(OLD)
    (file := tmp_path / "out" / theirs).parent.mkdir(exist_ok=True)
    file.write_bytes(b"own")  # Of the same size.

    with pytest.raises(BadInput, match="has files that sft did not write"):
        out.write(NEW)
    assert file.read_bytes() == b"own" and (tmp_path / "out/gone.txt").exists()


@pytest.mark.parametrize("fatal", range(5))
def test_an_export_that_dies_leaves_the_earlier_one_whole(tmp_path, dying_at, fatal):
    OutFolder("--out", str(out := tmp_path / "out")).write(OLD)
    dying_at(fatal)
    with pytest.raises(Killed):
        OutFolder("--out", str(out)).write(NEW)
    assert held(out) == OLD

    OutFolder("--out", str(out)).write(NEW)
    assert held(out) == NEW and list(tmp_path.iterdir()) == [out]


def test_an_empty_folder_of_the_users_outlasts_an_export(tmp_path):
    OutFolder("--out", str(tmp_path)).write(OLD)
    (tmp_path / "for later").mkdir()
    OutFolder("--out", str(tmp_path)).write(NEW)

    assert held(tmp_path) == NEW and (tmp_path / "for later").is_dir()


def test_a_link_stays_a_link_and_the_current_folder_stays_the_same_one(tmp_path):
    (out := tmp_path / "out [1]?").mkdir()
    (link := tmp_path / "link").symlink_to(out)
    OutFolder("--out", str(link)).write(OLD)
    inode = out.stat().st_ino
    with chdir(out):
        OutFolder("--out", ".").write(NEW)

    assert link.is_symlink() and held(out) == NEW and out.stat().st_ino == inode


def test_whenever_a_publication_dies_the_current_model_loads_and_a_retry_finishes_it(
    new_stable, tmp_path, dying_at
):
    stable, to = new_stable(publish={"to": "models"}), tmp_path / "models"
    first = stable.promote()
    before, run = score(to), stable.validate()
    for attempt in count():
        dying_at(1)  # Each attempt writes one file, and only a new one.
        try:
            second = stable.promote(run=run)
            break
        except Killed:
            assert score(to) == score(to / "current") == before and attempt < 12

    dying_at(None)
    assert attempt > 5 and second.published.to == str(to)
    assert score(to) == score(to / "current") == score(stable.file) != before
    assert score(to, tag=first.tag) == before

    # The recipe has stopped naming the place, but the model is withdrawn there too.
    sft.rollback(stable.file, overrides={"publish": {"to": None}})
    assert score(to) == score(to / "current") == before
    with pytest.raises(BadInput, match=r"has no model with the tag 'v7'. Its tags are 'v2-"):
        score(to, tag="v7")


def test_a_place_that_holds_another_model_is_not_published_to(new_stable, tmp_path):
    stable, to = new_stable(publish={"to": "models"}), str(tmp_path / "models")
    stable.promote()
    other = stable.prepared.resolved.but(track="other")
    sft.export(stable.file, tmp_path / "out", format="adapter")

    with pytest.raises(BadInput, match="holds the champion of mine, and the gate would not"):
        check_publishing(stable.home, other, stable.prepared["pin"], stable.prepared.do)
    with pytest.raises(BadInput, match=r"holds v1-\w+, which was not published from"):
        Shelf(Home(tmp_path / "another-home"), to)
    with pytest.raises(BadInput, match="holds an exported model"):
        Shelf(stable.home, str(tmp_path / "out"))


def test_neither_a_side_run_nor_a_child_recipe_publishes_in_a_recipes_place(tmp_path):
    parent, child = tmp_path / "parent.yaml", tmp_path / "child.yaml"
    parent.write_text("extends: cot-verify\npublish: {to: 'sftp://me:hush-hush@host/models'}")
    child.write_text("extends: parent.yaml")

    def place(file, **options):
        return resolve(Request(recipe=str(file), **options), tmp_path).recipe.publish.to

    assert re.fullmatch(r"sftp://hidden-\w+@host/models", place(parent))
    assert place(parent, demo=True) is place(parent, data="x.jsonl") is place(child) is None
    assert place(parent, demo=True, overrides={"publish": {"to": "a/b"}}) == str(tmp_path / "a/b")
