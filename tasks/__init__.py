"""One thin Prefect task for each step."""

from tasks.data import balance, download, pin, template, tokenize
from tasks.model import publish, train, validate
from tasks.run import Run
from tasks.step import step

__all__ = [
    "Run",
    "balance",
    "download",
    "pin",
    "publish",
    "step",
    "template",
    "tokenize",
    "train",
    "validate",
]
