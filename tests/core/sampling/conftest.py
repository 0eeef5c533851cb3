import json
import shutil

import pytest

from sft_core.config.layers import merge
from sft_core.config.recipe import Request, resolve
from sft_core.pipeline.lazy_steps import LazySteps
from sft_core.store.home import Home
from tests.support.rows import write_jsonl
from tests.support.solvers import Solvers, sums


class Project:
    """A recipe that samples from an endpoint, with a home of its own."""

    def __init__(self, folder, base, server):
        self.folder, self.server, self.home = folder, server, Home(folder / "home")
        self.problems = write_jsonl(folder / "problems.jsonl", sums(40))
        sample = {"models": [str(base)], "samples": 4, "endpoint": server.origin, "max_tokens": 64}
        own = {"path": "problems.jsonl", "sample": sample}
        data = {"sources": {"own": own}, "holdout": 0.3, "balance": "none"}
        self._settings = {"extends": "cot-verify", "model": {"name": str(base)}, "data": data}

    def resolved(self, sample=None, source=None, **settings):
        own = merge(source or {}, {"sample": sample or {}})
        settings = merge(merge(self._settings, {"data": {"sources": {"own": own}}}), settings)
        (file := self.folder / "mine.yaml").write_text(json.dumps(settings, default=str))
        return resolve(Request(recipe=str(file)))

    def steps(self, **settings):
        return LazySteps(self.home, self.resolved(**settings), lambda work: work.do(self.home))

    def made(self, **settings):
        """How many samples the endpoint writes for a run up to the grade step."""
        before = self.server.written.total()
        self.graded = self.steps(**settings)["grade"].graded["own"]
        return self.server.written.total() - before

    def lines(self, name="solutions.jsonl"):
        return list(map(json.loads, (self.graded.folder / name).read_bytes().splitlines()))


@pytest.fixture
def project(tmp_path, model_folder, monkeypatch):
    monkeypatch.setenv("SFT_RETRY_SECONDS", "0.01")
    with Solvers() as server:
        yield Project(tmp_path, model_folder(), server)


@pytest.fixture(scope="session")
def other_model(tmp_path_factory, model_folder):
    return shutil.copytree(model_folder("llama3", "qwen2"), tmp_path_factory.mktemp("m") / "other")
