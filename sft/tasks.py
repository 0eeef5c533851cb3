"""The pipeline's steps, for a Prefect flow of your own. `examples/own_step.py` is one."""

# ruff: noqa: E402

from contextlib import AbstractContextManager

from sft.shadowing import refuse_shadows

refuse_shadows()

from deployments.connection import any_server
from sft_core.base.frozen import Frozen
from sft_core.config.recipe import Request
from sft_core.store.home import Home
from sft_core.store.outputs import Output, Work
from tasks import Run, balance, download, pin, publish, step, template, tokenize, train, validate

__all__ = [
    "Frozen", "Output", "Request", "Run", "Work", "balance", "download", "pin", "publish", "server",
    "step", "template", "tokenize", "train", "validate",
]  # fmt: skip


def server() -> AbstractContextManager[None]:
    """Your Prefect server, else that of `sft serve`, else one for the length of the block."""
    return any_server(Home.default())
