"""A batch's way through a model to its losses. There are two paths, which give the same losses.

The plain path pads the rows, and runs the model as transformers does. The fast path lays them out
as a prefix tree (tree.py), attends over that (attention.py), fuses the small operations (fused.py),
and takes the loss inside the output layer (output_layer.py). `choose_path` takes the fast path only
after seeing it give the plain path's losses, on this very model.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sft_core.model import kernels
from sft_core.model.attention import (
    TREE_ATTENTION,
    Segments,
    Unsupported,
    register_attention,
    to_device,
)
from sft_core.model.fused import Fusion, checking_liger, fused_operations, fusion_of
from sft_core.model.layers import blocks, input_device, language_model
from sft_core.model.output_layer import (
    Criterion,
    logit_map_of,
    returning_logits_at,
    returning_losses,
    sums_by_sequence,
)
from sft_core.model.routing import Router
from sft_core.model.spec import ROUNDING, PathName
from sft_core.model.tree import Tree, build_tree, containing, inputs_of, tree_size
from sft_core.text.token_rows import Tokens

log = logging.getLogger(__name__)

# Parts of the last layer that take each position by itself, and that no key or value depends on.
_SKIPPABLE = ("mlp", "self_attn.q_proj", "self_attn.o_proj")

_last_layers: WeakKeyDictionary[Any, Any] = WeakKeyDictionary()


class _Pass(NamedTuple):
    losses: Tensor
    """Of each label, a token to be predicted. Under autograd, the fast path has only their sum.
    With a criterion, either path has only its value."""
    router_logits: Sequence[Tensor]
    row_counts: np.ndarray
    """How many rows each position stands for: none if it is padding, several if it is shared."""


class ModelPath(ABC):
    """A way to run a model on a batch of sequences."""

    name: PathName

    def __init__(self, model: Any) -> None:
        self.model = model
        self.call = model
        """Runs the forward pass. Training replaces it with DeepSpeed's wrapper of the model."""
        self.device = input_device(model)
        self.router: Router | None = None
        """Training sets it if the model is to learn from its router's loss too."""

    @staticmethod
    @abstractmethod
    def cost(sequences: Sequence[Tokens]) -> int:
        """How many positions go through the model."""

    @property
    def fusion(self) -> Fusion:
        return Fusion()

    def summed_loss(
        self, sequences: Sequence[Tokens], criterion: Criterion | None = None
    ) -> Tensor:
        """The sum of the losses of all target tokens, or what the `criterion` makes of each
        sequence's, ready for a backward pass. With a `router` it is the very pass of `routed`, so
        that its memory is measured as training will use it."""
        if self.router:
            return self.routed(sequences, criterion)[0]
        return self._forward(sequences, criterion).losses.sum()

    def routed(
        self, sequences: Sequence[Tokens], criterion: Criterion | None = None
    ) -> tuple[Tensor, Tensor]:
        """The summed loss, and the load that the sequences put on the experts."""
        assert self.router
        losses, router_logits, rows = self._forward(sequences, criterion, routed=True)
        rows_T = to_device(rows.astype(np.float32), self.device)
        return losses.sum(), self.router.load(router_logits, rows_T)

    @abstractmethod
    def losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> list[np.ndarray]:
        """The loss of each target token, as one array for each sequence. With `in_float32`, the
        output layer runs in float32, whatever the model's precision."""

    def close(self) -> None:  # noqa: B027
        """Undo what the path has changed in the model."""

    @abstractmethod
    def _forward(
        self, sequences: Sequence[Tokens], criterion: Criterion | None, routed: bool = False
    ) -> _Pass: ...

    def _run(self, ids: np.ndarray, routed: bool, **options: Any) -> tuple[Tensor, Any]:
        """What the model returns as its logits, which on the fast path are losses already. Then, if
        `routed`, its routers' logits."""
        options |= {"output_router_logits": True} if routed else {}
        output = self.call(input_ids=to_device(ids, self.device), use_cache=False, **options)
        return output.logits, output.router_logits if routed else ()


class PlainPath(ModelPath):
    """The model as transformers runs it, but with logits only at the labels. Padding is on the
    right, where nothing attends to it."""

    name = "plain"

    @staticmethod
    def cost(sequences: Sequence[Tokens]) -> int:
        return len(sequences) * max((len(inputs_of(each)) for each in sequences), default=0)

    @torch.no_grad()
    def losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> list[np.ndarray]:
        ends = np.cumsum([len(sequence.targets) for sequence in sequences])
        losses = self._forward(sequences, None, in_float32=in_float32).losses
        return np.split(losses.cpu().numpy(), ends[:-1])

    def _forward(
        self,
        sequences: Sequence[Tokens],
        criterion: Criterion | None,
        routed: bool = False,
        in_float32: bool = False,
    ) -> _Pass:
        width = self.cost(sequences) // len(sequences)
        # A row's choices differ only in their labels, and each step's prompt begins the next one's.
        is_scoring = not (torch.is_grad_enabled() or routed)
        run, rows = np.unique(
            containing(sequences) if is_scoring else range(len(sequences)), return_inverse=True
        )
        ids, is_token = np.zeros((len(run), width), np.int64), np.zeros((len(run), width), bool)
        for row, inputs in enumerate(inputs_of(sequences[index]) for index in run):
            ids[row, : len(inputs)], is_token[row, : len(inputs)] = inputs, True
        places = np.concatenate(
            [row * width + each.targets - 1 for row, each in zip(rows, sequences, strict=True)]
        )
        targets = [each.ids[each.targets].astype(np.int64) for each in sequences]

        with returning_logits_at(self.model.get_output_embeddings(), places, in_float32):
            logits, router_logits = self._run(ids, routed)
        is_narrowed = logits.shape[:2] == (1, len(places))  # A model's code may bypass the layer.
        logits = logits.flatten(0, 1)
        logits = logits if is_narrowed else logits[to_device(places, logits.device)]
        wanted = to_device(np.concatenate(targets), logits.device)
        losses = cross_entropy(logits.float(), wanted, reduction="none")
        if criterion:
            losses = criterion(sums_by_sequence(losses, list(map(len, targets)))).float()
        return _Pass(losses, router_logits, is_token.flatten())


class TreePath(ModelPath):
    """The fast path: no padding, shared prefixes computed once, and logits only at the labels."""

    name = "tree"
    cost = staticmethod(tree_size)

    def __init__(self, model: Any) -> None:
        """Changes how the model runs, until `close`."""
        super().__init__(model)
        register_attention()
        if not (text := language_model(model))._can_set_attn_implementation():
            raise Unsupported("the model does not use transformers' attention interface")
        self._logit_map = logit_map_of(model)
        with ExitStack() as changes:
            changes.enter_context(_only_at_labels(model))
            changes.enter_context(fused_operations(model))
            changes.callback(text.set_attn_implementation, text.config._attn_implementation)
            text.set_attn_implementation(TREE_ATTENTION)
            self._changes = changes.pop_all()

    @property
    def fusion(self) -> Fusion:
        return fusion_of(self.model)

    def close(self) -> None:
        self._changes.close()

    @torch.no_grad()
    def losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> list[np.ndarray]:
        tree = build_tree(sequences)
        losses = self._on_tree(tree, in_float32=in_float32).losses.flatten().float().cpu().numpy()
        return [losses[labels] for labels in tree.labels_of]

    def _forward(
        self, sequences: Sequence[Tokens], criterion: Criterion | None, routed: bool = False
    ) -> _Pass:
        return self._on_tree(build_tree(sequences), criterion, routed)

    def _on_tree(
        self,
        tree: Tree,
        criterion: Criterion | None = None,
        routed: bool = False,
        in_float32: bool = False,
    ) -> _Pass:
        segments = Segments(tree)
        arguments = segments.as_arguments(self.device)
        with returning_losses(self.model, tree, self._logit_map, in_float32, criterion):
            losses, router_logits = self._run(tree.ids[None], routed, **arguments)
        if segments.calls < self.model.config.get_text_config().num_hidden_layers:
            raise Unsupported("some of the model's layers mix tokens by other means than attention")
        return _Pass(losses, router_logits, tree.row_counts)


def choose_path(
    model: Any, ids: np.ndarray, longest: int, wanted: bool
) -> tuple[ModelPath, str | None]:
    """The path to use and, if it is the plain one, why. `ids` are real text to try both on. Leaves
    the model in evaluation mode."""
    model.eval()
    with kernels.without_tf32():
        reason = _why_not_tree(model, ids, longest) if wanted else "train.share_prefixes is off"
    if reason:
        log.log(logging.WARNING if wanted else logging.INFO, "Using the plain path: %s", reason)
        return PlainPath(model), reason
    return TreePath(model), None


def probe(ids: np.ndarray, length: int) -> np.ndarray:
    """The first tokens of the real rows, so that a test's losses are of a realistic size."""
    return np.resize(ids[:length], length)


def obstacle_in_config(model: Any, longest: int) -> str | None:
    """What the model's config says that rules out the fast path."""
    config = model.config.get_text_config()
    for setting in ("attention_chunk_size", "window_size"):  # Llama 4's, and GPT-Neo's.
        if 0 < (window := getattr(config, setting, None) or 0) < longest:
            return f"the model attends to {window:,} tokens, and the longest row has {longest:,}"
    return None


def _why_not_tree(model: Any, ids: np.ndarray, longest: int) -> str | None:
    if obstacle := obstacle_in_config(model, longest):
        return obstacle
    text = probe(ids, min(48, max(longest, 12)))
    # The same shape of tree twice, with only the tokens of its other branches changed.
    first, second = _branching(text, shift=1), _branching(text, shift=2)
    expected = np.concatenate(PlainPath(model).losses(first))
    try:
        with checking_liger(model), closing(TreePath(model)) as path:
            got, again = path.losses(first), path.losses(second)
    except Unsupported as reason:
        return str(reason)
    except (TypeError, ValueError, IndexError, AttributeError, RuntimeError) as error:
        return f"the model fails on a tree ({type(error).__name__}: {error})"

    allowed = ROUNDING[str(model.dtype).removeprefix("torch.")] * expected.mean()
    if not (difference := np.abs(np.concatenate(got) - expected).mean()) <= allowed:
        return f"on a tree, the model's losses differ by {difference:.2g} a token"
    if not np.abs(got[0] - again[0]).mean() <= allowed / 10:
        return "on a tree, one branch changes the losses of another"
    return None


def _branching(text: np.ndarray, shift: int) -> list[Tokens]:
    """Three rows: the text, one that shares its first third, and one that shares none of it.
    Every other token has a label, so that the last layer has positions to skip."""
    fork = len(text) // 3
    rows = [text]
    for shared in (fork, 0):
        # Token 0 sorts first, so these come before the text, where a leak would reach the text.
        rest = np.roll(text, shift * fork)[shared + 1 :]
        rows.append(np.concatenate([text[:shared], [0], rest]))
    return [Tokens(ids.astype(np.int32), np.arange(len(ids) - 1, 0, -2)[::-1]) for ids in rows]


@contextmanager
def _only_at_labels(model: Any) -> Iterator[None]:
    """Run the last layer's `_SKIPPABLE` parts at the labels' places alone, with zeros elsewhere.

    There, a position without a label is needed only as a key and a value. A verifier's row has a
    few labels in hundreds of tokens, so this saves most of a layer. A pass for a router's loss
    skips nothing, since the last router must see every token.
    """
    if (layer := _last_layer(model)) is None:
        yield
        return
    segments: Segments | None = None

    # The layer's own arguments are also there when activation checkpointing runs it again.
    def note(_layer: Any, _inputs: Any, options: dict[str, Any]) -> None:
        nonlocal segments
        segments = None if options.get("output_router_logits") else Segments.among(options)

    def narrow(_part: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        if not segments:
            return None
        hidden_1TD, *rest = inputs
        return hidden_1TD.index_select(-2, segments.on(hidden_1TD.device).labelled), *rest

    def widen(_part: Any, _inputs: Any, output: Tensor | tuple[Any, ...]) -> Any:
        if not segments:
            return None
        if isinstance(output, tuple):  # Some mixtures of experts add their routers' scores.
            return widen(_part, _inputs, output[0]), *output[1:]
        whole = output.new_zeros(*output.shape[:-2], segments.tokens, output.shape[-1])
        whole[..., segments.on(output.device).labelled, :] = output
        return whole

    with ExitStack() as hooks:
        hooks.enter_context(layer.register_forward_pre_hook(note, with_kwargs=True))
        for name, part in layer.named_modules():
            if name in _SKIPPABLE:
                hooks.enter_context(part.register_forward_pre_hook(narrow))
                hooks.enter_context(part.register_forward_hook(widen))
        yield


@torch.no_grad()
def _last_layer(model: Any) -> Any:
    """The layer that a pass runs last. None if it also runs earlier, as in a looped model."""
    if model not in _last_layers:
        order = []
        with ExitStack() as hooks:
            for layer in blocks(model):
                hook = layer.register_forward_pre_hook(lambda called, _: order.append(called))
                hooks.enter_context(hook)
            ids = torch.ones(1, 2, dtype=torch.long, device=input_device(model))
            model(input_ids=ids, use_cache=False)
        _last_layers[model] = order[-1] if order and order.count(order[-1]) == 1 else None
    return _last_layers[model]
