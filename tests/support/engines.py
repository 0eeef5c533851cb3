"""Engines in this process, where a test can watch them and need not wait for one to start."""

from contextlib import ExitStack, contextmanager

import pytest

from sft_core.inference import pool
from sft_core.inference.engine import Engine
from sft_core.inference.worker import do_job


class _InProcess(ExitStack):
    def __init__(self, worker, folder):
        super().__init__()
        folder.mkdir(parents=True)
        self.engine, self.job = Engine(), worker.job

    def send(self, job):
        self.job = job


@contextmanager
def engines_in_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(pool, "RunningWorker", _InProcess)
        patch.setattr(
            pool, "await_results", lambda each, *_: [do_job(e.engine, e.job) for e in each]
        )
        yield
