"""`sft predict`: load a model, answer the rows of one file, and let the devices go."""

from pathlib import Path

from sft_core.base.errors import BadInput
from sft_core.loaded.locating import Locator
from sft_core.loaded.model import predictions_for, read_rows
from sft_core.loaded.queries import Prediction, Query, numbered
from sft_core.loaded.resident import Resident


def predict_file(
    locator: Locator, file: Path, best: bool, vote: bool, max_new_tokens: int | None
) -> list[Prediction]:
    """A prediction for each row, in order, or with `best` or `vote` for each question."""
    with Resident(locator, "command") as resident:
        asked, records = read_rows(resident.served, file, picks=best or vote)
        if any(isinstance(row, Query) for row in asked):
            resident.load()
            predictions = predictions_for(resident, asked, records, best, vote, max_new_tokens)
        else:
            predictions = numbered([row for row in asked if not isinstance(row, Query)])
    if all("rejected" in each for each in predictions):
        why = next((f" Row {each['row']}: {each['rejected']}." for each in predictions), "")
        raise BadInput(f"{file} has no row that the model can answer.{why}")
    return predictions
