"""What a run's fork server imports: the libraries of the training and of the engines."""

from sft_core.host.fork_server import ForkServer
from sft_core.host.hardware import accelerator_env, gpus
from sft_core.host.workers import ENVIRONMENT

_MODULES = (
    "deepspeed.launcher.launch",
    "sft_core.training.trainer",
    "sft_core.training.callback",
    "sft_core.training.arguments",
    "sft_core.inference.engine",
    "sft_core.inference.jobs",
)


def fork_server() -> ForkServer:
    return ForkServer(_MODULES, ENVIRONMENT | accelerator_env(cuda=bool(gpus())))
