"""Reading one file, as the download step does."""

import json

from sft_core.config.settings import DataSettings
from sft_core.data.example import Example
from sft_core.data.reading import FileRows, SetAside
from sft_core.data.row_reader import ReadSettings


def read(path, variables=("question", "solution"), **settings):
    """An `Example` for each row, or the reason that it was set aside."""
    data = DataSettings(path=str(path), **settings)
    rows = FileRows(ReadSettings.taken_from(data, prompt_variables=variables), path, path.name, 0)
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
