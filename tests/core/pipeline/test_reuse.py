"""The data steps do only what is new, and write the bytes of a run from nothing."""

import shutil
from collections import Counter
from random import Random

import pytest

from sft_core.data import tables
from sft_core.data.file_rows import FileRows
from sft_core.store import Home
from sft_core.store.gc import collect_garbage
from sft_core.text import steps
from sft_core.text.encoding import Encoder
from sft_core.text.rendering import Renderer
from tests.support.pipeline import Prepared, mix_of, recipe_of
from tests.support.rows import graded, write_jsonl


@pytest.fixture
def new_home(home, model_folder, tmp_path):
    """An empty home, but for the tokenizer, which takes longest."""
    tokenizer = Prepared(
        home, recipe_of("cot-verify", model_folder(), "demo:solutions", data={"max_rows": 9})
    ).done["tokenizer"]

    def make():
        made = Home(tmp_path / f"home-{len(list(tmp_path.glob('home-*')))}")
        shutil.copytree(tokenizer.folder, made.output("tokenizer", tokenizer.folder.name))
        return made

    return make


@pytest.fixture
def work(monkeypatch):
    """Counts the rows that are read, rendered and encoded."""
    counts = Counter()

    def counting(owner, method, size=lambda *_: 1):
        original = getattr(owner, method)

        def counted(self, *arguments):
            counts[owner.__name__] += size(*arguments)
            return original(self, *arguments)

        monkeypatch.setattr(owner, method, counted)

    counting(FileRows, "_example")
    counting(Renderer, "render_row")
    counting(Encoder, "encode_rows", len)
    return counts


@pytest.fixture
def folder(tmp_path):
    for number in range(4):
        write_jsonl(tmp_path / f"data/{number}.jsonl", graded(20, start=20 * number))
    return tmp_path / "data"


@pytest.fixture
def prepare(new_home, model_folder, folder, work):
    home = new_home()

    def run(path=folder, **data):
        work.clear()
        data = {"holdout": 0.3, "balance": "none"} | data
        return Prepared(home, recipe_of("cot-verify", model_folder(), path, data=data))

    return run


def contents(prepared):
    return [
        ({name: entry.digest for name, entry in output.manifest.files.items()}, output.figures)
        for output in prepared.outputs
    ]


def test_a_new_or_grown_file_costs_its_own_rows(prepare, folder, work):
    prepare()
    write_jsonl(folder / "1b.jsonl", graded(3, start=100))
    prepare()
    assert +work == {"FileRows": 6, "Renderer": 6, "Encoder": 6}

    write_jsonl(folder / "0.jsonl", [*graded(20), *graded(1, start=200)])
    prepare()
    assert +work == {"FileRows": 42, "Renderer": 2, "Encoder": 2}

    (folder / "2.jsonl").unlink()
    (folder / "0.jsonl").rename(folder / "9.jsonl")
    prepare()
    assert not +work


def test_rows_that_are_too_long_are_not_encoded_again(prepare, folder, work):
    longest = int(list(prepare().tokenize.figures["lengths"])[-3].partition("-")[0])
    assert prepare(max_length=longest).tokenize.figures["too_long"]
    write_jsonl(folder / "4.jsonl", graded(1, start=100))
    prepare(max_length=longest)

    assert work["Encoder"] == 2


def test_other_settings_reuse_nothing_that_they_change(prepare, work):
    prepare()
    prepare(responses=["No", "Yes"])
    assert +work == {"Renderer": 160, "Encoder": 160}

    prepare(label="not label")
    assert +work == {"FileRows": 160, "Renderer": 160, "Encoder": 160}


def test_a_shard_outlasts_a_new_commit_of_its_dataset(prepare, folder, work, own_hub):
    shards = {
        f"data/train-0000{n}-of-00004.jsonl": (folder / f"{n}.jsonl").read_bytes() for n in range(4)
    }
    own_hub.put("datasets", "owner/rows", dict(list(shards.items())[:3]))
    prepare("owner/rows")
    own_hub.put("datasets", "owner/rows", shards)
    prepare("owner/rows")

    assert +work == {"FileRows": 40, "Renderer": 40, "Encoder": 40}


def test_nothing_is_taken_from_a_damaged_output(prepare, folder, work):
    ids = prepare().tokenize.folder / "train/ids"
    ids.write_bytes(bytes(ids.stat().st_size))
    write_jsonl(folder / "4.jsonl", graded(1, start=100))
    prepare()

    assert (work["Renderer"], work["Encoder"]) == (2, 162)


def test_gc_spares_an_output_while_it_is_built_on(prepare, folder, monkeypatch):
    first, write = prepare(), steps._write_rendered
    monkeypatch.setattr("sft_core.store.gc._UNCLAIMED_SECONDS", -1)
    found = []

    def collecting(*arguments):
        found.extend(each.path for each in collect_garbage(first.home, dry_run=True))
        write(*arguments)

    monkeypatch.setattr(steps, "_write_rendered", collecting)
    write_jsonl(folder / "4.jsonl", graded(1, start=100))
    prepare()

    assert first.tokenize.folder in found and first.template.folder not in found


def conversation(number):
    turns = [
        ("user", f"Question {number}"),
        ("assistant", "<think>good</think>" + "hello " * (number % 9 + 1)),
    ]
    return {
        "messages": [{"role": role, "content": text} for role, text in turns * (number % 3 + 1)],
        "kind": 0,
    }


@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_changes_gives_the_bytes_of_a_fresh_run(
    new_home, model_folder, tmp_path, monkeypatch, seed
):
    monkeypatch.setattr(tables, "_BLOCK_ROWS", 16)
    monkeypatch.setattr(tables, "_BLOCK_BYTES", 3000)
    random, home = Random(seed), new_home()
    faults = [{"question": "?", "kind": 0}, graded(1)[0] | {"solution": "<|im_end|>", "kind": 1}]

    def some_rows():
        rows = [
            row | {"kind": random.randrange(4)}
            for row in graded(random.randint(1, 20), random.randrange(80))
        ]
        return rows + random.sample(faults, random.randrange(3))

    files = {"base": [row | {"kind": 0} for row in graded(40)], "other": some_rows()}
    for night in range(4):
        files[f"{random.random()}"] = some_rows()
        files[random.choice(list(files))] += some_rows()
        random.choice([random.shuffle, list.reverse, len])(files[random.choice(list(files))])
        files.pop(
            random.choice([name for name in files if name != "base"]) if night == 2 else "", None
        )
        shutil.rmtree(tmp_path / "data", ignore_errors=True)
        for name, rows in files.items():
            write_jsonl(tmp_path / f"data/{name}.jsonl", rows)
        chats = write_jsonl(
            tmp_path / "chats.jsonl", map(conversation, range(night, 25 + 5 * night))
        )
        sources = [
            ("graded", {"path": tmp_path / "data", "where": {"kind": [0, 1, 2]}}),
            ("chats", {"path": chats, "verdict": False, "weight": random.choice([0.5, 1, 2.5])}),
        ]
        random.shuffle(sources)
        data = {
            "holdout": random.choice([0.3, 0.4]),
            "max_rejected": None,
            "prompt_template": "{{ question }}{{ solution }}",
            "responses": ["No", "Yes"],
            "max_length": 80,
            "too_long": "cut",
        }
        recipe = mix_of(
            "cot-verify", model_folder(), dict(sources), data=data, validation={"slice_by": "kind"}
        )
        built_on_others = Prepared(home, recipe)

        assert contents(built_on_others) == contents(Prepared(new_home(), recipe))
    figures = built_on_others.tokenize.figures
    assert figures["cut"] and figures["too_long"]
