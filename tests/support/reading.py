"""Reading one file, as the download step does."""

import json

from sft_core.config.settings import DataSettings
from sft_core.data.example import Example
from sft_core.data.file_rows import FileRows
from sft_core.data.source import Source
from sft_core.data.tables import SetAside


def read(path, variables=("question", "solution"), **settings):
    """An `Example` for each row, or the reason that it was set aside."""
    data = DataSettings(path=str(path), **settings)
    source = Source.of(data).but(prompt_variables=variables)
    rows = FileRows(source, (path.name, path, "train"), 0)
    return [
        row.reason
        if isinstance(row, SetAside)
        else Example(**json.loads(row.body) | {"group": str(row.group)})
        for row in rows
    ]


def texts(examples):
    return [
        each if isinstance(each, str) else tuple(message["content"] for message in each.messages)
        for each in examples
    ]
