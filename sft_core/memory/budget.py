"""The memory that one training process needs, and so how large its micro-batches may be.

A `Budget` works that out from the model's `Footprint`, the training's `Setup` and a micro-batch's
`Shape`. It depends on total sizes, never on the memory that happens to be free, so a resumed run
makes the same micro-batches as its first attempt. Importable without torch.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import NamedTuple, Self

from sft_core.base.frozen import Frozen
from sft_core.host.hardware import Device
from sft_core.model.spec import (
    CPU_CHUNK_LOGITS,
    GPU_CHUNK_LOGITS,
    Numerics,
    PathName,
    bytes_of_weights,
)
from sft_core.model.tree import inputs_of, segment_lengths
from sft_core.text.token_rows import Tokens

BUCKET = 200_000_000
"""How many gradients DeepSpeed reduces at once."""

# DeepSpeed's default for stage3_max_live_parameters.
_MOST_GATHERED = 1_000_000_000
# And for sub_group_size: ZeRO-3 keeps the optimizer's tensors in pieces of about this many values.
_SUB_GROUP = 1_000_000_000
# Kept free for CUDA's context and libraries, or on a CPU for Python's.
_RUNTIME_BYTES = 1 << 30


class _Tuning(NamedTuple):
    usable_share: float
    """The share of memory to plan on. The rest goes to fragmentation or to other programs."""
    chunk_logits: int
    least_tokens: int
    """Below this, passes are so small that they idle the device and split groups of rows."""
    enough_tokens: int
    """Past this a larger micro-batch is no faster, and only takes more memory."""


GPU = _Tuning(0.94, GPU_CHUNK_LOGITS, least_tokens=2048, enough_tokens=16384)
CPU = _Tuning(0.7, CPU_CHUNK_LOGITS, least_tokens=256, enough_tokens=2048)


class Shape(NamedTuple):
    """The sizes of a micro-batch. The memory of its activations is a linear function of them."""

    flat_tokens: int = 0
    """Positions computed, in a batch that shares no prefix."""
    branching_tokens: int = 0
    """Positions computed, in a batch that shares one. Keys and values are copied for each row."""
    gathered_keys: int = 0
    """How many such copies there are. A long prefix with many tails has far more than tokens."""
    scores: int = 0
    """Pairs of a query and a key on the plain path. Eager attention keeps a weight for each."""
    labels: int = 0
    passes: int = 1
    segments: int = 0
    """The runs of tokens without a fork that a tree consists of."""

    @property
    def tokens(self) -> int:
        return self.flat_tokens + self.branching_tokens

    def bytes_at(self, rates: Sequence[float]) -> int:
        return round(sum(rate * size for rate, size in zip(rates, self, strict=True)))

    @classmethod
    def of(cls, path: PathName, sequences: Sequence[Tokens]) -> Self:
        labels = sum(len(each.targets) for each in sequences)
        if path == "plain":
            width = max((len(inputs_of(each)) for each in sequences), default=0)
            rows = len(sequences)
            return cls(flat_tokens=rows * width, scores=rows * width**2, labels=labels)
        segments = segment_lengths(sequences)
        tokens, keys = sum(own for own, _ in segments), sum(seen for _, seen in segments)
        if keys == tokens:
            return cls(flat_tokens=tokens, labels=labels, segments=len(segments))
        return cls(
            branching_tokens=tokens, gathered_keys=keys, labels=labels, segments=len(segments)
        )


Rates = tuple[float, ...]
"""The bytes that one unit of each of a `Shape`'s sizes takes."""


class Activations(Frozen):
    """What autograd saves in a forward pass."""

    path: PathName
    everything: Rates
    checkpointed: Rates
    """With activation checkpointing: each layer's input, and what is saved outside the layers."""
    largest_layer: Rates
    flash_backward: Rates | None = None
    """What FlashAttention allocates in a layer's backward pass, if a tree runs on it."""

    def saved(self, shape: Shape, checkpointing: bool) -> int:
        return shape.bytes_at(self.checkpointed if checkpointing else self.everything)


class ParameterCounts(Frozen):
    """Counts of the base model's parameters."""

    total: int
    in_towers: int = 0
    """Those that text does not pass through, which are never trained."""
    linear: int
    """Those in linear layers, which quantization shrinks."""
    stored_bits: int | None = None
    """The bits of each linear weight, if the model's files are already quantized."""
    largest_block: int
    """Those in the largest layer or embedding table, which ZeRO-3 has to gather whole."""
    tensors: dict[int, int]
    """How many tensors there are of each size."""
    output: int
    vocabulary: int
    for_each_rank: int
    """The parameters that a LoRA of rank 1 on `lora.modules` would have."""


class Footprint(Frozen):
    """What a model takes under any `Setup`: its parameters, and the bytes for each token."""

    weights: ParameterCounts
    activations: Activations | None
    """None for a model that cannot run without its real weights."""


class Setup(Frozen):
    """The settings that decide how much memory a training takes."""

    device: Device
    ranks: int
    host_bytes: int
    """This process's share of the CPU's memory."""
    numerics: Numerics
    lora_rank: int
    zero_stage: int
    offload_optimizer: bool
    offload_weights: bool
    pin_memory: bool = True
    """Whether what is offloaded is in page-locked memory."""
    bucket: int = BUCKET
    eight_bit_states: bool
    checkpointing: bool | None
    """Whether to checkpoint activations. With None, the budget decides."""


class Need(Frozen):
    """The bytes that one device holds at its peak."""

    weights: int
    gradients: int
    optimizer: int
    working: int
    """A pass's activations or the optimizer step's float32 gradients, whichever is more."""

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.working


@dataclass(frozen=True)
class Budget:
    """The memory that a model with this footprint needs under this setup."""

    footprint: Footprint
    setup: Setup

    @property
    def path(self) -> PathName:
        return self.footprint.activations.path if self.footprint.activations else "plain"

    @property
    def usable(self) -> int:
        return max(0, round(self.setup.device.memory * self._tuning.usable_share) - _RUNTIME_BYTES)

    @property
    def trained(self) -> int:
        weights = self.footprint.weights
        return weights.for_each_rank * self.setup.lora_rank or weights.total - weights.in_towers

    def need(self, shape: Shape, checkpointing: bool) -> Need:
        working = max(self._state.working, self.activations(shape, checkpointing))
        return self._state.but(working=working)

    def activations(self, shape: Shape, checkpointing: bool) -> int:
        """The peak bytes of activations in a forward and backward pass, or 0 if unknown."""
        if not (measured := self.footprint.activations):
            return 0
        # A layer's backward pass holds gradients about as large as what the layer saved, and
        # under checkpointing it first computes that again.
        layer = shape.bytes_at(measured.largest_layer)
        # Attention's turn comes after the MLP's. With many gathered keys it takes more.
        attention = shape.bytes_at(measured.flash_backward) if measured.flash_backward else 0
        backward = max(0.75 * layer, attention) + layer * checkpointing
        return round(measured.saved(shape, checkpointing) + max(backward, self._loss(shape)))

    def holds(self, shape: Shape, checkpointing: bool) -> bool:
        """Whether a pass fits. The optimizer's step may not, whatever the batch."""
        return self._state.but(working=self.activations(shape, checkpointing)).total <= self.usable

    def holds_batch(self, sequences: Sequence[Tokens]) -> bool:
        return self.holds(Shape.of(self.path, sequences), self.always_checkpoints)

    def capacity(self, checkpointing: bool) -> int:
        """The most tokens in a micro-batch, if it is of short rows with few labels."""
        sizes = range(1, self._tuning.enough_tokens + 1)
        return bisect_right(
            sizes, False, key=lambda size: not self.holds(Shape(flat_tokens=size), checkpointing)
        )

    @cached_property
    def always_checkpoints(self) -> bool:
        """Whether every pass is checkpointed, and not only a row that is too long for memory."""
        if self.setup.checkpointing is not None:
            return self.setup.checkpointing
        return self.capacity(False) < min(self._tuning.least_tokens, self.capacity(True))

    def needs_recompute(self, shape: Shape) -> bool:
        may_choose = self.setup.checkpointing is None
        return self.always_checkpoints or (may_choose and not self.holds(shape, False))

    @property
    def offloaded(self) -> int:
        """The bytes that each process offloads from its GPU to the CPU's memory."""
        if not self._is_gpu:
            return 0
        setup, blocks = self.setup, self.offloaded_blocks()
        moments = self.trained * (self._optimizer_width - 4) * setup.offload_optimizer
        # Torch rounds each block of pinned memory up to a power of two.
        held = (1 << (size - 1).bit_length() if setup.pin_memory else size for size in blocks)
        return sum(held) + moments // setup.ranks

    def offloaded_blocks(self) -> list[int]:
        """The bytes of each tensor that DeepSpeed pins for a process: all but Adam's moments."""
        setup, weights, width = self.setup, self.footprint.weights, self.setup.numerics.width
        own, blocks = ceil(self.trained / setup.ranks), []
        if setup.offload_optimizer:
            piece = _SUB_GROUP if setup.zero_stage == 3 else own
            # The weights and their gradients in float32, and the sum of a step's gradients.
            blocks += [4 * min(piece, own - start) for start in range(0, own, piece)] * 2
            blocks.append(own * width)
        if setup.offload_weights or (setup.offload_optimizer and setup.zero_stage < 3):
            blocks.append(own * width)  # The trained weights, in the model's precision.
        if setup.offload_optimizer and setup.zero_stage < 3 and not setup.lora_rank:
            blocks.append(max(weights.tensors) * width)  # Room for any one gradient.
        if setup.offload_weights:
            # Each is pinned as it loads. Torch keeps that block even once a trained one has moved.
            for size, count in weights.tensors.items():
                blocks += [ceil(size / setup.ranks) * width] * count
        return blocks

    @property
    def _is_gpu(self) -> bool:
        return self.setup.device.capability is not None

    @property
    def _tuning(self) -> _Tuning:
        return GPU if self._is_gpu else CPU

    @property
    def _optimizer_width(self) -> int:
        """The optimizer's bytes for one parameter: a float32 copy, and Adam's two moments."""
        return 4 + (2 if self.setup.eight_bit_states else 8)

    @property
    def _all_weights(self) -> int:
        weights, setup = self.footprint.weights, self.setup
        base = bytes_of_weights(weights.total, weights.linear, setup.numerics, weights.stored_bits)
        return base + weights.for_each_rank * setup.lora_rank * setup.numerics.width

    def _share(self, from_stage: int, is_offloaded: bool) -> float:
        """The fraction that each device holds of something that ZeRO shards from this stage on."""
        if is_offloaded and self._is_gpu:
            return 0
        return 1 / self.setup.ranks if self.setup.zero_stage >= from_stage else 1

    @cached_property
    def _state(self) -> Need:
        setup, width = self.setup, self.setup.numerics.width
        held = self._all_weights * self._share(3, setup.offload_weights)
        gathered = max(_MOST_GATHERED, 2 * self.footprint.weights.largest_block) * width
        # A CPU gives no memory to the part of the bucket that is never written.
        bucket = setup.bucket if self._is_gpu else min(setup.bucket, self.trained)
        gradients = self.trained * self._share(2, setup.offload_optimizer and setup.zero_stage > 1)
        states = self.trained * self._share(1, setup.offload_optimizer)
        # The step widens the gradients to float32. Stage 2 first copies them into one tensor.
        stepping = 4 + (2 if setup.zero_stage == 2 and width == 2 else 0)
        return Need(
            weights=round(min(self._all_weights, held + gathered)),
            gradients=round((gradients + bucket) * width),
            optimizer=round(states * self._optimizer_width),
            working=round(states * stepping),
        )

    def _loss(self, shape: Shape) -> int:
        """The temporary bytes of the output layer and the loss, beyond what autograd saves."""
        weights, width = self.footprint.weights, self.setup.numerics.width
        if self.path == "plain":
            return weights.vocabulary * 8 * shape.labels
        logits = min(weights.vocabulary * shape.labels, self._tuning.chunk_logits)
        gradient = 0 if self.setup.lora_rank else weights.output * (4 + width)
        return logits * (12 + 2 * width) + gradient
