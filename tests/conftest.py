import gc
import os
from functools import cache

import pytest
from hypothesis import settings

from sft_core.host.fork_server import forking_from
from sft_core.host.hardware import gpus
from sft_core.host.processes import collect_garbage_rarely
from sft_core.pipeline.preloading import fork_server
from sft_core.store.home import Home
from tests.support.hub import Hub
from tests.support.web import Web
from tests.support.webhook import Webhook

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

collect_garbage_rarely()

# Tests run side by side, and a tiny model gains nothing from threads.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("WANDB_MODE", "offline")
os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
if not gpus():  # Triton reads it as it is imported, which TRL and torch do.
    os.environ.setdefault("TRITON_INTERPRET", "1")

LONG = (
    "tests/chaos/",
    "tests/deployments/",
    "tests/flows/",
    "tests/release/test_stored.py",
    "tests/core/training/test_worker.py",
    "tests/core/commands/test_smoke_test.py",
)


def pytest_collection_modifyitems(items):
    """The long files first, so that no core is left alone with one at the end."""
    items.sort(key=lambda item: not any(part in item.nodeid for part in LONG))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not gpus():
        pytest.skip("needs a GPU")


def pytest_collection_finish():
    """Or each of the engine's `gc.collect()` would scan every library that the tests import."""
    gc.freeze()


@pytest.fixture(scope="session", autouse=True)
def _forked_workers(worker_id):
    """The workers that tests start share one import. A command starts its own, as for a user."""
    with forking_from(fork_server()) as server:
        if worker_id != "master":  # In a long session: now, before a test changes the environment.
            server.start()
        yield


@pytest.fixture(scope="module")
def hub():
    with Hub() as hub:
        yield hub


@pytest.fixture
def own_hub(tmp_path, monkeypatch):
    """A new Hub, to which this very process talks."""
    with Hub() as hub:
        hub.serve_this_process(monkeypatch, tmp_path / "hf")
        yield hub


@pytest.fixture
def web():
    with Web() as web:
        yield web


@pytest.fixture(scope="module")
def webhook():
    with Webhook() as webhook:
        yield webhook


@pytest.fixture(scope="module")
def grader():
    from sft_core.grading.comparer import (
        AnswerComparer,  # `make gpu-check` runs without its libraries.
    )

    with AnswerComparer() as grader:
        yield grader


@pytest.fixture(scope="session")
def home(tmp_path_factory):
    """Shared, so that each tokenizer is fetched once. Keys come from content, so that is safe."""
    return Home(tmp_path_factory.mktemp("home"))


@pytest.fixture(scope="session")
def model_folder(tmp_path_factory):
    """A tiny model of this architecture, with a tokenizer for this real chat template."""
    from tests.support.models import save_model
    from tests.support.tokenizers import tokenizer_for

    @cache
    def build(template="qwen2_5", architecture="llama"):
        folder = tmp_path_factory.mktemp(f"{architecture}-{template}")
        return save_model(folder, architecture, tokenizer_for(template), initializer_range=0.1)

    return build
