"""Pins come back from disk as they were, however many files they list."""

from sft_core.pipeline.pins import LONG_LIST, PINS, Pins, pin
from sft_core.store import Home
from tests.support.pipeline import recipe_of
from tests.support.rows import graded, write_jsonl


def test_a_long_list_of_files_is_stored_apart_and_read_back_whole(tmp_path, model_folder):
    for number in range(LONG_LIST + 1):
        write_jsonl(tmp_path / f"rows/part-{number}.jsonl", graded(1, start=number))
    pins = pin(recipe_of("cot-verify", model_folder(), tmp_path / "rows"))
    home, file = Home(tmp_path / "home"), tmp_path / PINS
    pins.store(home, file)

    assert len(pins.data) == LONG_LIST + 1 and "part-" not in file.read_text()
    assert Pins.stored(home, file) == pins
