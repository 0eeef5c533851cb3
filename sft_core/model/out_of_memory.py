"""Recognizing an out-of-memory error, and retrying inference on smaller batches."""

from collections.abc import Callable, Iterable
from typing import TypeVar

import torch

from sft_core.base.errors import Failure
from sft_core.host.watchdog import heartbeat

Item = TypeVar("Item")
Out = TypeVar("Out")

# Torch raises OutOfMemoryError only on a GPU, and CUDA's libraries have messages of their own.
_SIGNS = ("can't allocate memory", "out of memory", "CUBLAS_STATUS_ALLOC_FAILED")


def is_out_of_memory(error: Exception) -> bool:
    by_words = isinstance(error, RuntimeError) and any(sign in str(error) for sign in _SIGNS)
    return by_words or isinstance(error, torch.OutOfMemoryError | MemoryError)


def too_large_alone(error: Exception) -> Failure:
    return Failure(
        "Out of memory, even for one row. Try model.quantize=4bit or a lower limit on its "
        f"length.\n{error}"
    )


def halving_on_oom(run: Callable[[list[Item]], Iterable[Out]], batch: list[Item]) -> list[Out]:
    """Call `run`, halving the batch whenever memory runs out. Only for stateless work."""
    try:
        results = list(run(batch))
        heartbeat()
        return results
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        if len(batch) == 1:
            raise too_large_alone(error) from None
    # Outside the handler, whose traceback holds on to the tensors.
    middle = len(batch) // 2
    return halving_on_oom(run, batch[:middle]) + halving_on_oom(run, batch[middle:])
