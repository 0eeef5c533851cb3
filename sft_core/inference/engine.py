"""`Engine`: a loaded model that computes losses, generates and merges."""

import gc
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from sft_core.base.errors import Failure
from sft_core.inference.decoding import Decoding, choose_decoding
from sft_core.inference.interface import Losses, Prompt, Sampling, Sequences, Watch
from sft_core.inference.losses import Scorer
from sft_core.inference.sampler import Sampler
from sft_core.model.layers import expert_stacks, input_device
from sft_core.model.loading import check_vocabulary, load_for_inference
from sft_core.model.lora import add_adapter, merge_for_good, merged_adapter, remove_adapter
from sft_core.model.paths import ModelPath
from sft_core.model.spec import ROUNDING, DeviceMap, ModelSpec
from sft_core.store.samples import Sample
from sft_core.text.profile import GENERATION_CONFIG, load_tokenizer

_PROBE = "A train goes 60 km in 1.5 hours, so its speed is 60 / 1.5 = 40 km/h. Is that right?"
# A shard of a model that is offloaded has to fit in the CPU's memory.
_SHARD_SIZE = "5GB"


class Engine:
    """Holds one model at a time. Adapters on one base share one load of that base."""

    _model: Any = None
    _spec: ModelSpec
    _scorer: Scorer | None = None
    _decoding: type[Decoding] | None = None

    def __init__(self) -> None:
        self._state = _ModelState()
        self.prepared: Any = None
        """What a job leaves for the jobs after it, until the next `use`: serving's `Predictor`."""

    def use(
        self, spec: ModelSpec, device_map: DeviceMap | None = None, is_export: bool = False
    ) -> None:
        """Make this the model that the other methods use, loading only what is new. `device_map`
        says where to put a model that is too large for one device. An export has to load as
        transformers and PEFT alone would load it, with no weight missing or left over."""
        self.prepared = None
        if self._model is not None and spec.load_key != self._spec.load_key:
            self._state.reset()
            self._model = None
            self._scorer = None
            gc.collect()  # An offloaded model's hooks refer to one another, and keep it in memory.
        if self._model is None:
            self._model = load_for_inference(spec, device_map, is_export)
            self._decoding = None
            self._spec, self._device_map = spec.but(adapter=None), device_map
        if is_export or spec.adapter != self._spec.adapter:
            self._state.reset()
            self._scorer = None
            remove_adapter(self._model)
            if spec.adapter:
                add_adapter(self._model, spec.adapter, as_it_is=is_export)
        self._spec = spec

    @property
    def model(self) -> Any:
        """The transformers model, with its adapter unmerged, until the next call of the engine."""
        self._state.reset()
        return self._model

    def losses(
        self,
        rows: Sequence[Sequences],
        in_float32: bool = False,
        plain: bool = False,
        on_batch: Callable[[int], None] | None = None,
    ) -> Losses:
        """The summed loss of each sequence of each row. Shared prefixes are computed once (the fast
        path), unless `plain` asks for transformers' own forward pass.

        With `in_float32` the output layer runs in that precision, or the verdicts of a
        half-precision model would tie. `on_batch` gets the size of each finished batch."""
        return self._current_scorer().losses(rows, in_float32, plain, on_batch)

    def plain_because(self, ids: np.ndarray, longest: int) -> str | None:
        """Why not all rows of up to this length can take the fast path. `ids` are real text."""
        return self._current_scorer().plain_because(ids, longest)

    def check_vocabulary(self, ids: np.ndarray) -> None:
        check_vocabulary(self._model, ids)

    def generate(
        self,
        prompts: Sequence[Prompt],
        sampling: Sampling,
        save: Callable[[list[Sample]], None],
        watch: Watch | None = None,
    ) -> None:
        """`save` gets the samples as they end."""
        self._state.merge_adapter(self._model)
        self._decoding = self._decoding or choose_decoding(self._model, self.probe_ids())
        Sampler(self._model, self._spec, sampling, save, self._decoding, watch).sample(prompts)

    def merge(self, output: Path) -> float:
        """Save the model with its adapter merged in, and load what was saved. Returns how much
        that changed the logits, as a share of their size."""
        self._state.reset()
        spec, expected = self._spec, self._probe_logits()
        merge_for_good(self._model, self._device_map.folder if self._device_map else None)
        self._model.save_pretrained(output, max_shard_size=_SHARD_SIZE)
        (output / GENERATION_CONFIG).unlink(missing_ok=True)  # `export` writes its own.
        self.use(spec.but(weights=output, adapter=None), self._device_map, is_export=True)
        change = self._probe_logits() - expected
        difference = float(change.norm() / expected.norm())
        if expert_stacks(self._model) and spec.numerics.dtype != "float32":
            # Rounding sends a few tokens to other experts. A faulty merge changes nearly all.
            difference = float((change.norm(dim=-1) / expected.norm(dim=-1)).median())
        if not difference <= ROUNDING[spec.numerics.dtype]:
            raise Failure(
                f"Once merged, the model's logits differ by {difference:.1%}. Publish the adapter "
                "(publish.merge=false), or merge with model.dtype=float32."
            )
        return difference

    def probe_ids(self) -> list[int]:
        """Some ordinary text, to try the model on."""
        return load_tokenizer(self._spec.tokenizer).encode(_PROBE).ids

    def _current_scorer(self) -> Scorer:
        if self._scorer is None:
            open_path = partial(self._state.path, model=self._model)
            self._scorer = Scorer(self._model, self._spec.runtime, open_path)
        return self._scorer

    @torch.no_grad()
    def _probe_logits(self) -> torch.Tensor:
        ids = torch.tensor([self.probe_ids()], device=input_device(self._model))
        output = self._model(input_ids=ids, use_cache=False)
        return (output.logits.float() - output.logits.float().mean(-1, keepdim=True)).cpu()


class _ModelState:
    """A model is as it was loaded, or has its adapter merged, or is patched for one path. It
    stays as the last call needed it, until a call needs it otherwise.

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
