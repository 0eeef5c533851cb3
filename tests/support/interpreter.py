"""Liger's real kernels on a CPU, under Triton's interpreter. Run as a module, it is
many_jobs.py with them."""

from collections import Counter
from contextlib import contextmanager

import pytest

from sft_core.host.workers import serve_job
from sft_core.model import fused


@contextmanager
def interpreted_liger():
    """Has a CPU count as Liger's device. Yields how often Triton has launched each kernel."""
    import triton.language as tl
    from liger_kernel.ops import rms_norm
    from triton.runtime import interpreter

    launches, launch = Counter(), interpreter.GridExecutor.__call__
    convert = interpreter._implicit_cvt

    def counted(executor, *arguments, **options):
        launch(executor, *arguments, **options)
        launches[executor.fn.__name__] += 1

    def as_compiled(argument):
        is_float = isinstance(argument, float)
        return (
            interpreter.interpreter_semantic.to_tensor(argument) if is_float else convert(argument)
        )

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused, "_DEVICE_TYPE", "cpu")
        patch.setattr(interpreter.GridExecutor, "__call__", counted)
        # Unlike the compiler, the interpreter makes no tensor of a float, and has no libdevice.
        patch.setattr(interpreter, "_implicit_cvt", as_compiled)
        patch.setattr(rms_norm, "rsqrt", lambda value: tl.rsqrt(value))
        yield launches


if __name__ == "__main__":
    from tests.support.many_jobs import Jobs, train_each

    with interpreted_liger():
        serve_job(Jobs, train_each)
