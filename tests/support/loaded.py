"""A loaded model's child processes as plain calls, where a test can watch and break them."""

import pickle
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pkgutil import resolve_name
from types import SimpleNamespace

import pytest

from sft_core.host import child
from sft_core.serving import replicas
from sft_core.serving.predictor import Predictor


class ChildInProcess(ExitStack):
    def __init__(self, environment=None):
        super().__init__()
        self.environment, self._own = environment, SimpleNamespace(ANSWERER=Predictor())

    def send(self, function, *arguments):
        name = function.partition(":")[2]
        is_own = name.startswith("ANSWERER")
        self._function = attrgetter(name)(self._own) if is_own else resolve_name(function)
        self._arguments = pickle.loads(pickle.dumps(arguments))

    def result(self, stall_minutes=None):
        return self._function(*self._arguments)


@contextmanager
def children_in_process():
    with pytest.MonkeyPatch.context() as patch:
        for module in (child, replicas):
            patch.setattr(module, "Child", ChildInProcess)
        yield
