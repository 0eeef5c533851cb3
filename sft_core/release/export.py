"""A promoted model's folder.

model/             everything that someone needs to use the model
merged/, adapter/  the same in another form (see forms.py), if it is not uploaded in that form
tokenizer/         as the text steps read it, to score this model on later nights' rows
groups.npy         the groups that it was trained on
rows.npy           the ids of the rows that it was trained on
questions.parquet  their questions, so that it is never judged on one of them
witnesses.json     reference losses: a few rows, with the losses that validation found for them
report.html        the evidence on which it was promoted
"""

import shutil
from pathlib import Path

from sft_core.model.folder import (
    CONFIGS,
    add_tokenizer,
    processor_files,
    record_base_model,
    without_missing_code,
)
from sft_core.store.marker import MARKER, Marker
from sft_core.store.models import GROUPS, ROW_IDS, Model

CARD = "README.md"


def export(folder: Path, model: Model) -> None:
    shutil.copytree(model.folder, folder / "model")
    add_tokenizer(folder / "model", model.tokenizer.path)
    shutil.copytree(model.tokenizer.path, folder / "tokenizer")
    for file in (model.folder.parent / GROUPS, *model.folder.parent.glob(ROW_IDS)):
        shutil.copy(file, folder)
    if model.is_adapter:
        record_base_model(folder / "model", model.base)
    else:
        for name, file in processor_files(model.base, model.folder / "config.json").items():
            shutil.copyfile(file, folder / "model" / name)
    files = {file.name: file for file in (folder / "model").iterdir()}
    for name in files.keys() & CONFIGS:
        files[name].write_bytes(without_missing_code(files[name], files))
    Marker.of(model, None if model.is_adapter else files.values()).save(folder / "model" / MARKER)
