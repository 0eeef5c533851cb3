"""DeepSpeed's launcher for one node. As a fork itself, it forks the ranks, which then have their
libraries already."""

import os
import time
from types import SimpleNamespace

from deepspeed.launcher import launch

from sft_core.host.fork_server import FORKED_VARIABLE, Fork

if __name__ == "__main__":
    if FORKED_VARIABLE in os.environ:
        launch.subprocess = SimpleNamespace(Popen=Fork)
    # It sleeps for a second after each look at its ranks, even the last, and the GPUs stay held.
    launch.time = SimpleNamespace(sleep=lambda seconds: time.sleep(seconds / 20))
    launch.main()
