"""What a fork server imports for a run or a command, and when it starts."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from sft_core.host.fork_server import ForkServer, forking_from
from sft_core.host.hardware import accelerator_env, gpus
from sft_core.host.workers import ENVIRONMENT
from sft_core.store import Do, Home, Output, Work

_OF_TRAINING = (
    "deepspeed.launcher.launch",
    "sft_core.training.trainer",
    "sft_core.training.callback",
    "sft_core.training.arguments",
)
_OF_JOBS = ("sft_core.inference.engine", "sft_core.inference.jobs")
_OF_SERVING = ("sft_core.serving.predictor", "sft_core.serving.service")


def fork_server() -> ForkServer:
    """For whatever trains. It has yet to be started."""
    return ForkServer((*_OF_TRAINING, *_OF_JOBS), ENVIRONMENT | accelerator_env(cuda=bool(gpus())))


@contextmanager
def preloading_for_scoring(home: Home, do: Do) -> Iterator[Do]:
    """A `do` that starts a fork server with the first work that is not cached. Its imports then
    overlap with reading and tokenizing the rows, and every model's replicas share them."""
    with forking_from(ours := ForkServer(_OF_JOBS, ENVIRONMENT)) as server:

        def preloading_do(work: Work) -> Output:
            if server is ours and not server.is_started:
                if found := work.find(home):
                    return found
                server.start()
            return do(work)

        yield preloading_do


def preloading_for_serving() -> AbstractContextManager[None]:
    """Leave the block when the model is loaded: its replicas outlive the fork server, whose memory
    is then freed."""
    return _started(ForkServer(_OF_SERVING, ENVIRONMENT))


def preloading_for_training() -> AbstractContextManager[None]:
    return _started(fork_server())


@contextmanager
def _started(ours: ForkServer) -> Iterator[None]:
    """Start it at once, so that its imports overlap with the caller's own work. The server of an
    enclosing block is used in its place, and left to its owner."""
    with forking_from(ours) as server:
        if server is ours:
            server.start()
        yield
