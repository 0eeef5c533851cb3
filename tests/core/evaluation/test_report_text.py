"""Markup in a row stays text in the report."""

import shutil

import pytest
from markdown_it import MarkdownIt
from playwright.sync_api import sync_playwright

from sft_core.evaluation.report.page import Report
from sft_core.store.runs import all_runs
from tests.support.league import League
from tests.support.rows import graded, write_jsonl

MARKUP = "<script>document.title='hacked'</script><img src=x> | **{{7*7}}** ``` <think>"


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs chromium on PATH")
def test_markup_in_a_row_is_shown_as_it_was_written_and_does_nothing(tmp_path, model_folder):
    rows = [
        row | {"question": f"{row['question']}? {MARKUP}", "kind": MARKUP} for row in graded(100)
    ]
    data = write_jsonl(tmp_path / "rows.jsonl", rows)
    league = League(tmp_path, model_folder(), data, validation={"slice_by": "kind"})
    prepared = league.prepare()
    trained = league.train(prepared, 0.9)
    (trained.folder / "history.json").write_text('[{"step": 1, "loss": 2.0}]')
    validation, found = league.validate(prepared, trained)
    report = Report(league.home, all_runs(league.home)[0], validation, found, trained)
    artifact = MarkdownIt().enable("table").render(report.markdown(will_publish=True))

    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        for html in (report.html(), artifact):
            page.set_content(html)
            cells = page.locator("td").all_text_contents()

            assert MARKUP in cells and f"? {MARKUP}" in page.text_content("body")
            assert page.title() != "hacked" and not page.locator("img[src=x], think").count()
