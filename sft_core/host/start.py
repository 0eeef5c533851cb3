"""`python -m sft_core.host.start -m MODULE ...` is `python -m MODULE ...`, with quicker imports."""

import sys

from sft_core.host.forks import run_as_python
from sft_core.host.processes import collect_garbage_rarely

if __name__ == "__main__":
    collect_garbage_rarely()
    run_as_python(*sys.argv[1:])
