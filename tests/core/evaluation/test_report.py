"""The validation report keeps a row's markup as text, and says where the model stands."""

import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from sft_core.evaluation.report import ValidationReport
from sft_core.reports import markdown
from sft_core.store.champions import champion_folder
from sft_core.store.runs import REPORT, Moment, all_runs
from tests.support.league import League
from tests.support.rows import graded, write_jsonl

MARKUP = "<script>document.title='hacked'</script><img src=x> | **{{7*7}}** ``` <think>"


@pytest.fixture
def league(tmp_path, model_folder):
    rows = [
        row | {"question": f"{row['question']}? {MARKUP}", "kind": MARKUP} for row in graded(100)
    ]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    return League(tmp_path, model_folder(), data, validation={"slice_by": "kind"})


def validated(league, accuracy):
    prepared = league.prepare()
    trained = league.train(prepared, accuracy)
    (trained.folder / "history.json").write_text('[{"step": 1, "loss": 2.0}]')
    validation, found = league.validate(prepared, trained)
    record = all_runs(league.home)[0]
    return validation, ValidationReport(league.home, record, validation, found, trained)


def champions_page(league):
    folder = champion_folder(league.home, league.track, league.champions.current.id)
    return (folder / REPORT).read_text("utf-8")


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_markup_in_a_row_is_shown_as_it_was_written_and_does_nothing(league):
    _, report = validated(league, 0.9)
    artifact = markdown.render(report.artifact(Moment.PUBLISHING))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for html in (report.page(Moment.PENDING), MarkdownIt().enable("table").render(artifact)):
            page.set_content(html)
            cells = page.locator("td").all_text_contents()

            assert MARKUP in cells and f"? {MARKUP}" in page.text_content("body")
            assert page.title() != "hacked" and not page.locator("img[src=x], think").count()


def test_only_a_champions_page_says_promoted_and_never_that_of_an_earlier_attempt(league, tmp_path):
    passed, report = validated(league, 0.9)
    pending = (file := report.save(tmp_path)).read_text("utf-8")
    league.publisher.promote("run", passed.but(report=file))

    assert "<h1>Would be promoted</h1>" in pending and "<p>The gain in balanced" in pending
    assert champions_page(league) == pending.replace("Would be promoted", "Promoted")

    refused, report = validated(league, 0.3)
    forced = refused.decision.but(promoted=True, verdict="forced")
    league.publisher.promote("run", refused.but(decision=forced, report=report.save(tmp_path)))

    assert "<h1>Not promoted</h1>" in champions_page(league)
