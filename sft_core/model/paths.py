"""Two ways to compute the same losses: the plain path (padded rows) and the fast path (a tree)."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from sft_core.model import attention
from sft_core.model.attention import Segments, Unsupported, to_device
from sft_core.model.fusing import fused_operations
from sft_core.model.last_layer import only_at_labels
from sft_core.model.layers import input_device
from sft_core.model.logit_map import logit_map_of
from sft_core.model.output_layer import returning_logits_at, returning_losses
from sft_core.model.spec import PathName
from sft_core.model.tree import Tree, build_tree, inputs_of, tree_size
from sft_core.text.token_rows import Tokens


class ModelPath(ABC):
    name: PathName

    def __init__(self, model: Any) -> None:
        self.model = model
        self.call = model
        """Runs the forward pass. Training replaces it with DeepSpeed's wrapper of the model."""
        self.device = input_device(model)

    @staticmethod
    @abstractmethod
    def cost(sequences: Sequence[Tokens]) -> int:
        """How many positions go through the model."""

    @abstractmethod
    def summed_loss(self, sequences: Sequence[Tokens]) -> Tensor:
        """The sum of the losses of all target tokens, ready for a backward pass."""

    @abstractmethod
    def losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> list[np.ndarray]:
        """The loss of each target token, as one array for each sequence. With `in_float32`, the
        output layer runs in float32, whatever the model's precision."""

    def close(self) -> None:  # noqa: B027
        """Undo what the path has changed in the model."""


class PlainPath(ModelPath):
    """The model as transformers runs it, but with logits only at the labels. Padding is on the
    right, where nothing attends to it."""

    name = "plain"

    @staticmethod
    def cost(sequences: Sequence[Tokens]) -> int:
        return len(sequences) * max((len(inputs_of(each)) for each in sequences), default=0)

    def summed_loss(self, sequences: Sequence[Tokens]) -> Tensor:
        return self._losses(sequences).sum()

    @torch.no_grad()
    def losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> list[np.ndarray]:
        ends = np.cumsum([len(sequence.targets) for sequence in sequences])
        return np.split(self._losses(sequences, in_float32).cpu().numpy(), ends[:-1])

    def _losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> Tensor:
        width = self.cost(sequences) // len(sequences)
        ids, rows = np.zeros((len(sequences), width), np.int64), list(range(len(sequences)))
        for row, inputs in enumerate(map(inputs_of, sequences)):
            ids[row, : len(inputs)] = inputs
        if not torch.is_grad_enabled():  # A row's choices differ only in what is predicted.
            distinct: dict[bytes, int] = {}
            rows = [distinct.setdefault(each.tobytes(), len(distinct)) for each in ids]
            ids = ids[np.unique(rows, return_index=True)[1]]
        places = np.concatenate(
            [row * width + each.targets - 1 for row, each in zip(rows, sequences, strict=True)]
        )
        targets = [each.ids[each.targets].astype(np.int64) for each in sequences]

        with returning_logits_at(self.model.get_output_embeddings(), places, in_float32):
            logits = self.call(input_ids=to_device(ids, self.device), use_cache=False).logits
        is_narrowed = logits.shape[:2] == (1, len(places))  # A model's code may bypass the layer.
        logits = logits.flatten(0, 1)
        logits = logits if is_narrowed else logits[to_device(places, logits.device)]
        wanted = to_device(np.concatenate(targets), logits.device)
        return cross_entropy(logits.float(), wanted, reduction="none")


class TreePath(ModelPath):
    """The fast path: no padding, shared prefixes computed once, and logits only at the labels."""

    name = "tree"
    cost = staticmethod(tree_size)

    def __init__(self, model: Any) -> None:
        """Changes how the model runs, until `close`."""
        super().__init__(model)
        attention.register()
        if not model._can_set_attn_implementation():
            raise Unsupported("the model does not use transformers' attention interface")
        self._logit_map = logit_map_of(model)
        with ExitStack() as changes:
            changes.enter_context(only_at_labels(model))
            changes.enter_context(fused_operations(model))
            changes.callback(model.set_attn_implementation, model.config._attn_implementation)
            model.set_attn_implementation(attention.NAME)
            self._changes = changes.pop_all()

    def close(self) -> None:
        self._changes.close()

    def summed_loss(self, sequences: Sequence[Tokens]) -> Tensor:
        return self._forward(build_tree(sequences)).squeeze()

    @torch.no_grad()
    def losses(self, sequences: Sequence[Tokens], in_float32: bool = False) -> list[np.ndarray]:
        tree = build_tree(sequences)
        losses = self._forward(tree, in_float32).flatten().float().cpu().numpy()
        return [losses[labels] for labels in tree.labels_of]

    def _forward(self, tree: Tree, in_float32: bool = False) -> Tensor:
        segments = Segments(tree)
        ids = to_device(tree.ids[None], self.device)
        with returning_losses(self.model, tree, self._logit_map, in_float32):
            output = self.call(input_ids=ids, use_cache=False, **segments.as_arguments(self.device))
        if segments.calls < self.model.config.get_text_config().num_hidden_layers:
            raise Unsupported("some of the model's layers mix tokens by other means than attention")
        return output.logits
