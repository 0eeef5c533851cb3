"""Replicas in this process, where a test can watch and break them, and need not wait for one."""

import pickle
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name

import pytest

from sft_core.host import child
from sft_core.inference import replicas
from sft_core.inference.engine import Engine


class ChildInProcess(ExitStack):
    """Its calls are plain ones. Each has an engine of its own, as a process would."""

    def __init__(self, environment=None, name=None):
        super().__init__()
        self.environment, self.engine = environment, Engine()

    def send(self, function, *arguments):
        self._function = resolve_name(function)
        self.arguments = pickle.loads(pickle.dumps(arguments))

    def result(self, stall_minutes=None):
        if self._function is replicas.run_in_child:
            return self.arguments[0].run(self.engine)
        return self._function(*self.arguments)


@contextmanager
def engines_in_process():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(replicas, "Child", ChildInProcess)
        patch.setattr(replicas, "results_of", lambda children, *_: [it.result() for it in children])
        yield


@contextmanager
def children_in_process():
    """The replicas, and every other child too."""
    with engines_in_process(), pytest.MonkeyPatch.context() as patch:
        patch.setattr(child, "Child", ChildInProcess)
        yield
