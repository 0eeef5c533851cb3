"""Turning the measurements of `sft doctor --train` into checks that pass, warn or fail."""

import math

from sft_core.base.frozen import Frozen
from sft_core.commands.doctor import Check
from sft_core.config.settings.model import Precision
from sft_core.memory.forecast import Forecast, gigabytes
from sft_core.store import Figures

# How far a step's loss or gradient norm may differ by rounding alone.
_ROUNDING: dict[Precision, float] = {"float32": 1e-3, "float16": 2e-2, "bfloat16": 5e-2}
# How far memory use may exceed the estimate: about the share of a small GPU that is kept free.
_ESTIMATE_TOLERANCE = 0.1

REPORT_IT = "Please report this, with the output of `sft doctor --train --json`."


class Step(Frozen):
    loss: float
    grad_norm: float
    tokens: int
    seconds: float
    """`tokens` and `seconds` are totals since the start of the training."""


class Training(Frozen):
    figures: Figures
    steps: tuple[Step, ...]


def fit(expected: Forecast) -> Check:
    found = (
        f"{gigabytes(expected.bytes)} of {gigabytes(expected.usable)} on {expected.processes} × "
        f"{expected.device.name}, with a row of {expected.row.tokens:,} tokens"
    )
    if expected.verdict in ("fits", "unknown"):
        return Check(name="fit", status="ok", found=found)
    if expected.verdict == "tight":
        return Check(name="fit", status="warning", found=found, remedy=expected.advice)
    return Check(name="fit", status="failed", found=expected.shortfall, remedy=expected.advice)


def memory(trained: Training, is_gpu: bool) -> Check:
    measured, estimated = (trained.figures[f"{e}_memory_bytes"] for e in ("measured", "estimated"))
    found = f"{measured / 1e9:.2f} GB measured, {estimated / 1e9:.2f} GB estimated"
    if not is_gpu:
        found += ". On a CPU the measure is the growth of the whole process"
    elif measured > (1 + _ESTIMATE_TOLERANCE) * estimated:
        remedy = f"A run may have to fall back to smaller micro-batches. {REPORT_IT}"
        return Check(name="memory", status="warning", found=found, remedy=remedy)
    return Check(name="memory", status="ok", found=found)


def fast_path(fast: Training, plain: Training, in_tf32: bool = False) -> Check:
    difference, agrees = _compared(fast, plain, in_tf32)
    found = f"losses and gradient norms are within {difference:.2g} of the plain path's"
    if agrees:
        return Check(name="fast path", status="ok", found=found)
    found = f"losses or gradient norms differ from the plain path's by {difference:.1%}"
    remedy = f"Set train.share_prefixes=false. {REPORT_IT}"
    return Check(name="fast path", status="failed", found=found, remedy=remedy)


def resume(
    whole: Training, resumed: Training, step: int, same_bytes: bool, in_tf32: bool = False
) -> Check:
    difference, agrees = _compared(whole, resumed, in_tf32)
    if resumed.figures["resumed_from"] != step:
        found = f"the checkpoint of step {step} was not used"
    elif not agrees:
        found = f"losses or gradient norms differ by {difference:.1%} after the checkpoint"
    else:
        how = "the same weights" if same_bytes else f"losses within {difference:.2g}"
        return Check(name="resume", status="ok", found=f"from step {step}, to {how}")
    return Check(name="resume", status="failed", found=found, remedy=REPORT_IT)


def _compared(first: Training, second: Training, in_tf32: bool) -> tuple[float, bool]:
    """The largest relative difference in the steps that both took, and whether it is rounding."""
    differences = [
        # A step that overflowed float16 has an infinite norm.
        0.0 if ours == theirs else abs(ours - theirs) / max(abs(theirs), 1e-12)
        for one, other in zip(first.steps, second.steps, strict=False)
        for ours, theirs in ((one.loss, other.loss), (one.grad_norm, other.grad_norm))
    ]
    largest = math.inf if any(map(math.isnan, differences)) else max(differences)
    # TF32 has as many digits as float16.
    allowed = max(_ROUNDING[first.figures["dtype"]], _ROUNDING["float16"] if in_tf32 else 0)
    return largest, largest <= allowed
