"""Whether a training fits its devices and, if not, the settings under which it would."""

import logging
from bisect import bisect_right
from collections.abc import Iterator
from typing import Any, Literal, Self

from sft_core.base.errors import BadInput
from sft_core.base.frozen import Frozen
from sft_core.host.hardware import Device
from sft_core.memory.budget import Budget, Need, Setup, Shape
from sft_core.model.spec import PathName
from sft_core.model.tree import WholeRow, tree_size
from sft_core.text.token_rows import Tokens

log = logging.getLogger(__name__)

Verdict = Literal["fits", "tight", "too-large", "unknown"]
"""`tight` leaves no margin for the runtime, and may well run out. `too-large` cannot fit."""

_QLORA_RANK = 16
_SHORTEST_USEFUL_ROW = 256


class LongestRow(Frozen):
    """The longest row, which has to fit by itself."""

    tokens: int
    labelled: float = 0
    """The share of its tokens that have a label."""

    @classmethod
    def of(cls, *sequences: Tokens) -> Self:
        """A preference pair counts as one row, with its prompt once."""
        tokens = tree_size([WholeRow(*each) for each in sequences])
        labels = sum(len(each.targets) for each in sequences)
        return cls(tokens=tokens, labelled=min(1, labels / tokens))

    def shape(self, path: PathName) -> Shape:
        labels = max(1, round(self.labelled * self.tokens))
        scores = self.tokens**2 if path == "plain" else 0
        return Shape(flat_tokens=self.tokens, scores=scores, labels=labels)


class Remedy(Frozen):
    settings: tuple[str, ...]
    """Changes to the recipe under which training would fit, as `--set` takes them."""
    bytes: int
    """What each device would then need."""


class Forecast(Frozen):
    device: Device
    processes: int
    verdict: Verdict
    row: LongestRow
    need: Need
    bytes: int
    """The sum of `need`."""
    usable: int
    offloaded: int
    host_bytes: int
    """The bytes that each process offloads to the CPU's memory, and how many it may have there."""
    activations: int
    checkpointing: bool
    """The bytes of activations for `row`, and whether they are checkpointed."""
    micro_batch_tokens: int | None
    """None where the activations cannot be known before the weights are there."""
    always_checkpoints: bool
    remedies: tuple[Remedy, ...]
    adapts: str | None = None

    @property
    def shortfall(self) -> str:
        if self.offloaded > self.host_bytes:
            return (
                f"Offloading needs {gigabytes(self.offloaded)} of the CPU's memory for each "
                f"process, and there are {gigabytes(self.host_bytes)}."
            )
        row = f", with a row of {self.row.tokens:,} tokens," if self.row.tokens > 1 else ""
        return (
            f"Training{row} needs {gigabytes(self.bytes)} for each process, and the "
            f"{self.device.name} has {gigabytes(self.usable)} to spare for it."
        )

    @property
    def advice(self) -> str:
        if not self.remedies:
            return "No setting would make it fit. It takes larger GPUs, or more of them."
        lines = [
            f"--set {' --set '.join(remedy.settings)}  ({gigabytes(remedy.bytes)})"
            for remedy in self.remedies
        ]
        return "\n  ".join(["It would fit with any one of these:", *lines])

    def describe(self) -> str:
        """As `sft plan` prints it."""
        need, checkpointed = self.need, ", checkpointed" * self.checkpointing
        is_pass = need.working == self.activations
        working = f"a row of {self.row.tokens:,} tokens{checkpointed}" if is_pass else "its step"
        parts = {
            "weights": need.weights,
            "gradients": need.gradients,
            "optimizer": need.optimizer,
            working: need.working,
            "in all": self.bytes,
            "usable": self.usable,
        }
        width = max(map(len, parts))
        lines = [f"Memory for each process, on {self.processes} × {self.device.name}:"]
        lines += [f"  {name:{width}}  {gigabytes(size):>9}" for name, size in parts.items()]
        if self.offloaded:
            lines.append(
                f"Each also keeps {gigabytes(self.offloaded)} in the CPU's memory, of which its "
                f"share is {gigabytes(self.host_bytes)}."
            )
        return "\n".join(filter(None, (*lines, self._conclusion(), self.adapts)))

    def enforce(self) -> None:
        """Raise if training cannot fit. If it is only tight, warn: the estimate may be wrong."""
        if self.verdict == "too-large":
            raise BadInput(f"{self.shortfall} {self.advice}")
        if self.verdict == "tight":
            log.warning("Memory may run out. %s %s", self.shortfall, self.advice)

    def _conclusion(self) -> str:
        if self.verdict == "unknown":
            return "The driver does not tell how much memory there is."
        if self.verdict != "fits":
            opening = "Memory may run out." if self.verdict == "tight" else "It does not fit."
            return f"{opening} {self.advice}"
        if self.micro_batch_tokens is None:
            return "That fits, but this model's activations are known only once training starts."
        how = "with" if self.always_checkpoints else "without"
        return (
            f"It fits. A micro-batch holds up to {self.micro_batch_tokens:,} tokens, {how} "
            "activation checkpointing."
        )


def forecast(budget: Budget, row: LongestRow) -> Forecast:
    shape, memory = row.shape(budget.path), budget.setup.device.memory
    checkpointing = budget.needs_recompute(shape)
    need = budget.need(shape, checkpointing)
    verdict: Verdict = "fits"
    if not memory:
        verdict = "unknown"
    elif need.total > memory or budget.offloaded > budget.setup.host_bytes:
        verdict = "too-large"
    elif need.total > budget.usable:
        verdict = "tight"
    is_measured = budget.footprint.activations is not None
    return Forecast(
        device=budget.setup.device,
        processes=budget.setup.ranks,
        verdict=verdict,
        row=row,
        need=need,
        bytes=need.total,
        usable=budget.usable,
        offloaded=budget.offloaded,
        host_bytes=budget.setup.host_bytes,
        activations=budget.activations(shape, checkpointing),
        checkpointing=checkpointing,
        micro_batch_tokens=budget.capacity(budget.always_checkpoints) if is_measured else None,
        always_checkpoints=budget.always_checkpoints,
        remedies=tuple(_remedies(budget, row)) if verdict in ("tight", "too-large") else (),
    )


def gigabytes(size: float) -> str:
    return f"{size / 1e9:,.{1 if size >= 1e9 else 2}f} GB"


def _needed(budget: Budget, row: LongestRow) -> int:
    shape = row.shape(budget.path)
    return budget.need(shape, budget.needs_recompute(shape)).total


def _fits(budget: Budget, row: LongestRow) -> bool:
    return _needed(budget, row) <= budget.usable and budget.offloaded <= budget.setup.host_bytes


def _remedies(budget: Budget, row: LongestRow) -> Iterator[Remedy]:
    """The changes under which the row fits, except those that contain an earlier remedy."""
    enough: list[set[str]] = []
    for settings, changes in _alternatives(budget.setup):
        other = Budget(budget.footprint, budget.setup.but(**changes))
        if _fits(other, row) and not any(each <= set(settings) for each in enough):
            enough.append(set(settings))
            yield Remedy(settings=settings, bytes=_needed(other, row))
    lengths = range(_SHORTEST_USEFUL_ROW, row.tokens, _SHORTEST_USEFUL_ROW)
    fitting = bisect_right(lengths, False, key=lambda n: not _fits(budget, row.but(tokens=n)))
    for length in lengths[:fitting][-1:]:
        needed = _needed(budget, row.but(tokens=length))
        yield Remedy(settings=(f"data.max_length={length}",), bytes=needed)


def _alternatives(setup: Setup) -> Iterator[tuple[tuple[str, ...], dict[str, Any]]]:
    """Recipe settings to try, each with its changes to `setup`. Those that do not change the
    trained weights come first, fastest first."""
    is_gpu = setup.device.capability is not None
    allow = ("train.extra.activation_checkpointing=true",) * (setup.checkpointing is False)

    def option(*settings: str, **changes: Any) -> tuple[tuple[str, ...], dict[str, Any]]:
        lacking = tuple(each for each in settings if each not in in_force)
        return (*allow, *lacking), changes | ({"checkpointing": True} if allow else {})

    in_force = {f"train.zero_stage={setup.zero_stage}"}
    in_force |= {"train.offload=true"} if setup.offload_optimizer else set()
    yield option()
    if setup.zero_stage < 2:
        yield option("train.zero_stage=2", zero_stage=2)
    if not setup.numerics.quantize:
        yield option("train.zero_stage=3", zero_stage=3, offload_weights=setup.offload_optimizer)
    if is_gpu and setup.zero_stage in (1, 2):
        yield option("train.offload=true", offload_optimizer=True)
    if is_gpu and not setup.numerics.quantize:
        everything = {"offload_optimizer": True, "offload_weights": True}
        yield option("train.zero_stage=3", "train.offload=true", zero_stage=3, **everything)
    if not setup.lora_rank:
        yield option("train.adam_8bit=true", eight_bit_states=True)
    rank = setup.lora_rank or _QLORA_RANK
    lora = () if setup.lora_rank else (f"lora.rank={rank}", "lora.modules=all-linear")
    if lora:
        yield option(*lora, lora_rank=rank, eight_bit_states=False)
    whole = ("train.zero_stage=2",) * (setup.zero_stage == 3)
    yield option(
        *(*lora, "model.quantize=4bit", *whole),
        numerics=setup.numerics.but(quantize="4bit"),
        lora_rank=rank,
        eight_bit_states=False,
        zero_stage=min(setup.zero_stage, 2),
        offload_weights=False,
    )
