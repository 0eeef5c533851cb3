"""`ModelState`: keeps a model as its last call needed it, until a call needs it otherwise."""

from contextlib import ExitStack, closing
from typing import Any

from sft_core.model.lora import merged_adapter
from sft_core.model.paths import ModelPath


class ModelState:
    """A model is as it was loaded, or has its adapter merged, or is patched for one path.

    A change costs too much to make for every batch: a merge takes the adapted weights to the CPU's
    memory and back, and the fast path visits every module. Call `reset` before any other use of the
    model, and before its adapter changes."""

    def __init__(self) -> None:
        self._undo = ExitStack()
        self._is_merged = False
        self._path: ModelPath | None = None

    def merge_adapter(self, model: Any) -> None:
        if not self._is_merged:
            self.reset()
            self._undo.enter_context(merged_adapter(model))
            self._is_merged = True

    def path(self, kind: type[ModelPath], model: Any) -> ModelPath:
        if not isinstance(self._path, kind):
            self.reset()
            self._path = self._undo.enter_context(closing(kind(model)))
        return self._path

    def reset(self) -> None:
        self._is_merged, self._path = False, None
        self._undo.close()
