import json
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import pytest

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.store.home import Home
from sft_core.store.outputs import Part, Work
from sft_core.store.runs import RunRecord, all_runs


class Say(Frozen):
    text: str


def say(settings, output, pause=0, fail=False, **_):
    (output.parent / "checkpoint").touch()
    (output / "a").write_text(settings.text)
    time.sleep(pause)
    if fail:
        raise Failure("half way")
    (output / "b").write_text("always the same")
    return {}


def work(text="x", version="1", inputs=None, **how):
    return Work("say", version, say, Say(text=text), inputs or {}, how)


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


def test_the_key_holds_settings_version_and_content_but_no_path_and_no_how():
    def reading(path, digest):
        return work(inputs={"rows": Part(path=path, digest=digest)}).key

    assert (
        len(
            {work().key, work("y").key, work(version="2").key, reading("a", "1"), reading("a", "2")}
        )
        == 5
    )
    assert work().key == work(pause=1).key
    assert reading("a", "1") == reading("b", "1")


def test_a_parts_digest_is_of_its_own_content(home):
    first, second = work("x").do(home), work("y").do(home)

    assert first.part("b").digest == second.part("b").digest
    assert first.part("a").digest != second.part("a").digest


def test_a_failure_leaves_no_output_but_keeps_checkpoints_until_success(home):
    with pytest.raises(Failure):
        work(fail=True).do(home)

    assert not home.output("say", work().key).exists()
    assert [path.name for path in home.work(work().key).iterdir()] == ["checkpoint"]
    assert not work().do(home).cached and not home.work(work().key).exists()


@pytest.mark.parametrize(
    ("file", "content"), [("a", "y"), ("a", None), ("manifest.json", "{"), ("manifest.json", None)]
)
def test_a_damaged_output_is_rebuilt(home, file, content):
    path = work().do(home).folder / file
    path.unlink() if content is None else path.write_text(content)
    output = work().do(home)

    assert not output.cached and (output.folder / "a").read_text() == "x"


def test_a_file_that_was_only_touched_is_still_cached(home):
    (work().do(home).folder / "a").touch()

    assert work().do(home).cached


def test_two_runs_that_need_the_same_work_do_it_once(home):
    with ThreadPoolExecutor() as pool:
        outputs = pool.map(lambda _: work(pause=0.3).do(home), range(2))

    assert sorted(output.cached for output in outputs) == [False, True]


def test_a_document_from_a_newer_version_is_refused_and_not_overwritten(home):
    manifest = work().do(home).folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"format": 2}))

    with pytest.raises(Failure, match="newer sft"):
        work().do(home)


def test_runs_come_newest_first_and_a_damaged_record_hides_no_other(home):
    for day in (1, 3, 2):
        RunRecord(id=str(day), recipe="r", started=datetime(2026, 1, day, tzinfo=UTC)).store(home)
    (home.runs / "1/record.json").write_text("")

    assert [run.id for run in all_runs(home)] == ["3", "2"]
