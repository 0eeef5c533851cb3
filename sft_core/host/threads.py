"""Background threads: for an action that repeats, and for a call that may never return."""

import multiprocessing.pool
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

Result = TypeVar("Result")


@contextmanager
def every(seconds: float, action: Callable[[], object]) -> Iterator[None]:
    """Call `action` at this interval, in a thread, until the block ends."""
    finished = threading.Event()

    def repeat() -> None:
        while not finished.wait(seconds):
            action()

    threading.Thread(target=repeat, daemon=True).start()
    try:
        yield
    finally:
        finished.set()


def call_within(seconds: float, call: Callable[..., Result], *arguments: Any) -> Result:
    """Raises `TimeoutError` if the call takes longer. It cannot be killed, so it is abandoned."""
    with multiprocessing.pool.ThreadPool(1) as pool:
        try:
            return pool.apply_async(call, arguments).get(seconds)
        except multiprocessing.TimeoutError:
            raise TimeoutError(f"no answer in {seconds:g} s") from None
