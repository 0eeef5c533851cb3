"""A batch of sequences that grow by a token at a time, and that rows can leave and join.

transformers' `generate` makes the cache and the inputs that an architecture needs. The loop is
ours, since its own continuous batching has one random stream for the whole batch.
"""

import logging
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, Protocol, Self

import torch
import transformers as hf
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer

from sft_core.model.layers import input_device
from sft_core.model.out_of_memory import is_out_of_memory
from sft_core.model.spec import ROUNDING

log = logging.getLogger(__name__)

# When its columns run out, a layer is copied into one with this many more, or a quarter more.
_SPARE_COLUMNS = 64


class Decoding(Protocol):
    """Call `logits` and `append` in turn."""

    def __init__(self, model: Any, prompts: Sequence[list[int]], pad_id: int) -> None: ...
    @property
    def can_be_joined(self) -> bool: ...
    def logits(self) -> Tensor: ...
    def append(self, rows: list[int], tokens: list[int]) -> None: ...
    def join(self, other: Self) -> None: ...


def choose_decoding(model: Any, ids: list[int]) -> type[Decoding]:
    """The fastest batch that is seen to give the logits of each row alone. Some models read their
    padding, or take their positions from the cache's width. `ids` are real text."""
    expected = _trial(_RowByRow, model, ids)
    allowed = ROUNDING[str(model.dtype).removeprefix("torch.")] * -expected.mean()
    for kind in (DecodingBatch, _ClosedBatch):
        try:
            if not (_trial(kind, model, ids) - expected).abs().mean() > allowed:
                return kind
            reason = "predicts otherwise with padding or a cache"
        except (TypeError, ValueError, LookupError, AttributeError, RuntimeError) as error:
            if is_out_of_memory(error):
                raise
            reason = f"fails with one ({type(error).__name__}: {error})"
    log.warning("Generating slowly, a row at a time and without a cache: the model %s", reason)
    return _RowByRow


def _trial(kind: type[Decoding], model: Any, ids: list[int]) -> Tensor:
    """Log-probabilities, while a row is copied, one leaves and one joins."""
    ids = (ids * 12)[:12]  # A tokenizer may have made few tokens of the text.
    batch, seen = kind(model, [ids, ids[4:7]], ids[0]), []
    for rows in ([1, 0, 1], [2, 1]):
        seen.append(batch.logits())
        batch.append(rows, ids[7 : 7 + len(rows)])
    seen.append((other := kind(model, [ids[2:8]], ids[0])).logits())
    other.append([0], ids[8:9])
    if batch.can_be_joined:
        batch.join(other)
    seen += [each.logits() for each in ([batch] if batch.can_be_joined else [batch, other])]
    return torch.cat(seen).log_softmax(-1).clamp(min=-100)  # Some models forbid tokens outright.


class _RowByRow:
    """Each row goes through the model alone, and whole, for every token."""

    can_be_joined = True

    def __init__(self, model: Any, prompts: Sequence[list[int]], pad_id: int) -> None:
        self._model, self._rows = model, list(prompts)

    @torch.no_grad()
    def logits(self) -> Tensor:
        rows = (torch.tensor([row], device=input_device(self._model)) for row in self._rows)
        outputs = (self._model(input_ids=row, use_cache=False) for row in rows)
        return torch.stack([each.logits[0, -1].float().clone() for each in outputs])

    def append(self, rows: list[int], tokens: list[int]) -> None:
        self._rows = [[*self._rows[row], token] for row, token in zip(rows, tokens, strict=True)]

    def join(self, other: Self) -> None:
        self._rows += other._rows


class DecodingBatch:
    """Rows are padded on the left, and share a cache."""

    _may_roll = True

    def __init__(self, model: Any, prompts: Sequence[list[int]], pad_id: int) -> None:
        self._model, self._pad_id, self._is_first = model, pad_id, True
        self.lengths = [len(each) for each in prompts]
        """Of each row, without its padding."""
        width, device = max(self.lengths), input_device(model)
        ids = [[pad_id] * (width - len(each)) + each for each in prompts]
        seen = [[0] * (width - len(each)) + [1] * len(each) for each in prompts]
        mask = torch.tensor(seen, device=device)
        self._ids, self._inputs = model.generate(
            input_ids=torch.tensor(ids, device=device),
            attention_mask=mask,
            generation_config=hf.GenerationConfig(
                max_new_tokens=1,
                pad_token_id=pad_id,
                use_cache=True,
                cache_implementation="dynamic",
            ),
            custom_generate=_arguments_of_generate,
        )
        cache = self._inputs.get("cache")
        self._inputs["use_cache"] = isinstance(cache, hf.Cache)  # Else it cannot be copied.
        self._layers: list[RollingLayer] = []
        kinds = set(map(type, cache.layers)) if type(cache) is hf.DynamicCache else set()
        if self._may_roll and kinds and kinds <= {DynamicLayer, DynamicSlidingWindowLayer}:
            # A sliding layer then keeps all its keys, and the mask hides the old ones.
            self._layers = cache.layers = [RollingLayer() for _ in cache.layers]
            self._inputs["attention_mask"] = mask  # `generate` drops one that hides nothing.

    @property
    def can_be_joined(self) -> bool:
        """Not if the model keeps a state of another kind, as recurrent layers do."""
        return bool(self._layers)

    @torch.no_grad()
    def logits(self) -> Tensor:
        """Run the model, and return each row's logits for its next token, in float32."""
        new_tokens = 1 if self._inputs["use_cache"] and not self._is_first else None
        prepared = self._model.prepare_inputs_for_generation(
            self._ids,
            next_sequence_length=new_tokens,
            is_first_iteration=self._is_first,
            **self._inputs,
        )
        layer = self._model.get_output_embeddings()
        with nullcontext() if new_tokens else layer.register_forward_pre_hook(_contiguous):
            output = self._model(**prepared, return_dict=True)
        self._inputs = self._model._update_model_kwargs_for_generation(
            output, self._inputs, is_encoder_decoder=False
        )
        self._is_first = False
        if self._layers and self._inputs["cache"].layers is not self._layers:
            self._layers = []  # Phi-3 starts a new cache when a row outgrows its short context.
        return output.logits[:, -1].float().to(self._ids.device)

    def append(self, rows: list[int], tokens: list[int]) -> None:
        """Go on with these rows, of which some may be repeats, and add a token to each."""
        if rows != list(range(len(self.lengths))):
            self._select(rows)
        self._ids = torch.cat([self._ids, self._ids.new_tensor(tokens)[:, None]], dim=1)
        self.lengths = [length + 1 for length in self.lengths]

    def join(self, other: "DecodingBatch") -> None:
        """Add the other's rows after these."""
        self.lengths += other.lengths
        self._ids = _stacked(self._ids, other._ids, self._pad_id)
        for name in self._tensors():
            self._inputs[name] = _stacked(self._inputs[name], other._inputs[name], 0)
        for layer, theirs in zip(self._layers, other._layers, strict=True):
            layer.join(theirs)

    def _select(self, rows: list[int]) -> None:
        index, self.lengths = self._ids.new_tensor(rows), [self.lengths[row] for row in rows]
        padding = self._ids.shape[1] - max(self.lengths) if self._layers else 0
        self._ids = self._ids[index, padding:]
        for name, tensor in self._tensors().items():
            self._inputs[name] = tensor.index_select(-2, index.to(tensor.device))[..., padding:]
        targets = self._ids.new_tensor([at for at, row in enumerate(rows) if at != row])
        sources = index[targets]
        for layer in self._layers:
            layer.drop_columns(padding)
            layer.select(len(rows), targets, sources)
        if self._inputs["use_cache"] and not self._layers:
            self._inputs["cache"].reorder_cache(index)

    def _tensors(self) -> dict[str, Tensor]:
        """The inputs that have a value for each row and column, such as the mask."""
        return {name: each for name, each in self._inputs.items() if torch.is_tensor(each)}


class _ClosedBatch(DecodingBatch):
    """With transformers' own cache, which keeps all its columns. No row can join."""

    _may_roll = False


def _arguments_of_generate(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **inputs: Any,
) -> tuple[Tensor, dict[str, Any]]:
    return input_ids, inputs


def _contiguous(_layer: Any, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """The prompts' last states are a slice. For that, torch copies a frozen weight for each row."""
    return tuple(each.contiguous() for each in inputs)


def _stacked(first: Tensor, second: Tensor, padding: int) -> Tensor:
    width = max(first.shape[-1], second.shape[-1])
    padded = [pad(each, (width - each.shape[-1], 0), value=padding) for each in (first, second)]
    return torch.cat(padded, dim=-2)


class RollingLayer(DynamicLayer):
    """A layer of transformers' cache of keys and values, which rows can leave and join cheaply.

    transformers' own layer copies all that it holds for every new token. This one writes in place.
    Its rows end in the same column, and the attention mask hides what lies before a row's first
    token.

                    start        end
        row 0   . . . A B C D E F . . .
        row 1   . . . x x x G H I . . .      a row that joined later
                . . . . . . . . . . . .      a free row

    Shapes: B rows, G key heads, W columns, D the size of a head.
    """

    _both: tuple["_Columns", ...] = ()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        if self._both:
            for columns, new in zip(self._both, (keys, values), strict=True):
                columns.append(new)
        else:
            self.lazy_initialization(keys, values)
            self._both = _Columns(keys.clone()), _Columns(values.clone())
        self._show()
        return self.keys, self.values

    def select(self, count: int, targets: Tensor, sources: Tensor) -> None:
        for columns in self._both:
            columns.select(count, targets, sources)
        self._show()

    def join(self, other: "RollingLayer") -> None:
        for columns, theirs in zip(self._both, other._both, strict=True):
            columns.join(theirs.held)
        self._show()

    def drop_columns(self, count: int) -> None:
        for columns in self._both:
            columns.drop_columns(count)
        self._show()

    def _show(self) -> None:
        if self._both:
            self.keys, self.values = (columns.held for columns in self._both)


class _Columns:
    """The keys, or the values."""

    def __init__(self, first_BGWD: Tensor) -> None:
        self._buffer, self._rows = first_BGWD, len(first_BGWD)
        self._start, self._end = 0, first_BGWD.shape[2]

    @property
    def held(self) -> Tensor:
        return self._buffer[: self._rows, :, self._start : self._end]

    def append(self, new_BGWD: Tensor) -> None:
        width = new_BGWD.shape[2]
        if self._end + width > self._buffer.shape[2]:
            self._move(self._rows, self._end - self._start)
        self._end += width
        self.held[:, :, -width:] = new_BGWD

    def select(self, count: int, targets: Tensor, sources: Tensor) -> None:
        """Keep `count` rows, of which only the `targets` change."""
        moved_BGWD = self.held[sources.to(self._buffer.device)]
        self._resize(count, self._end - self._start)
        self.held[targets.to(self._buffer.device)] = moved_BGWD

    def join(self, other_BGWD: Tensor) -> None:
        first, (rows, _, width, _) = self._rows, other_BGWD.shape
        self._resize(first + rows, max(width, self._end - self._start))
        self.held[first:, :, -width:] = other_BGWD

    def drop_columns(self, count: int) -> None:
        self._start += count

    def _resize(self, rows: int, width: int) -> None:
        if rows > len(self._buffer) or width > self._end:
            self._move(rows, width)
        self._rows, self._start = rows, self._end - width

    def _move(self, rows: int, width: int) -> None:
        held = self.held[:rows]
        (kept, heads, held_width, size), spare = held.shape, max(_SPARE_COLUMNS, width // 4)
        # Zeros, since a masked value is still multiplied, and a NaN there would spread.
        self._buffer = held.new_zeros(rows, heads, width + spare, size)
        self._buffer[:kept, :, width - held_width : width] = held
        self._start, self._end = 0, width
