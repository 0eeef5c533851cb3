"""`Engine`: a loaded model that scores, generates and merges."""

import gc
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from sft_core.base.errors import Failure
from sft_core.inference.decoding import Decoding, choose_decoding
from sft_core.inference.generation import Prompt, Sampling
from sft_core.inference.judge import Judge
from sft_core.inference.model_state import ModelState
from sft_core.inference.sampler import Sampler
from sft_core.inference.scorer import score_examples
from sft_core.model.layers import expert_stacks, input_device
from sft_core.model.loading import check_vocabulary, load_for_inference
from sft_core.model.lora import add_adapter, merge_for_good, remove_adapter
from sft_core.model.paths import ModelPath, PlainPath, choose_path
from sft_core.model.spec import ROUNDING, DeviceMap, ModelSpec
from sft_core.store import Figures
from sft_core.store.samples import Sample
from sft_core.text.profile import GENERATION_CONFIG, load_tokenizer
from sft_core.text.token_rows import TokenRows

_PROBE = "A train goes 60 km in 1.5 hours, so its speed is 60 / 1.5 = 40 km/h. Is that right?"
# A shard of a model that is offloaded has to fit in the CPU's memory.
_SHARD_SIZE = "5GB"


class Engine:
    """Holds one model at a time. Adapters on one base share one load of that base."""

    _model: Any = None
    _spec: ModelSpec
    _judge: Judge | None = None
    _decoding: type[Decoding] | None = None

    def __init__(self) -> None:
        self._state = ModelState()

    def use(
        self, spec: ModelSpec, device_map: DeviceMap | None = None, is_export: bool = False
    ) -> None:
        """Make this the model that the other methods use, loading only what is new. `device_map`
        says where to put a model that is too large for one device. An export has to load as
        transformers and PEFT alone would load it, with no weight missing or left over."""
        self._judge = None
        if self._model is not None and spec.load_key != self._spec.load_key:
            self._state.reset()
            self._model = None
            gc.collect()  # An offloaded model's hooks refer to one another, and keep it in memory.
        if self._model is None:
            self._model = load_for_inference(spec, device_map, is_export)
            self._decoding = None
            self._spec, self._device_map = spec.but(adapter=None), device_map
        if is_export or spec.adapter != self._spec.adapter:
            self._state.reset()
            remove_adapter(self._model)
            if spec.adapter:
                add_adapter(self._model, spec.adapter, as_it_is=is_export)
        self._spec = spec

    @property
    def model(self) -> Any:
        """The transformers model, with its adapter unmerged, until the next call of the engine."""
        self._state.reset()
        return self._model

    def score(
        self, rows: TokenRows, examples: list[int], name: str | None, plain: bool = False
    ) -> tuple[pd.DataFrame, Figures]:
        """Score these examples. It computes shared prefixes once (the fast path), unless `plain`
        asks for transformers' own forward pass. Progress is logged if the model has a `name`."""
        self.check_vocabulary(rows.ids)
        self._state.reset()
        path: ModelPath = PlainPath(self._model)
        fallback_reason = None
        if not plain:
            wanted = self._spec.runtime.share_prefixes
            path, fallback_reason = choose_path(self._model, rows.ids, rows.longest, wanted)
        with closing(path):
            scores = score_examples(path, self._spec, rows, examples, name)
        return scores, {"path": path.name, "plain_because": fallback_reason}

    @property
    def judge(self) -> Judge:
        """For verdicts on rows that are in memory. Its self-check runs once for each `use`."""
        if self._judge is None:
            probe = np.array(self._probe_ids())
            self._judge = Judge(self._model, self._state, self._spec.runtime, probe)
        return self._judge

    def check_vocabulary(self, ids: np.ndarray) -> None:
        check_vocabulary(self._model, ids)

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, save: Callable[[list[Sample]], None]
    ) -> None:
        """`save` gets the samples as they end."""
        self._state.merge_adapter(self._model)
        self._decoding = self._decoding or choose_decoding(self._model, self._probe_ids())
        Sampler(self._model, self._spec, sampling, save, self._decoding).sample(prompts)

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

    def _probe_ids(self) -> list[int]:
        return load_tokenizer(self._spec.tokenizer).encode(_PROBE).ids

    @torch.no_grad()
    def _probe_logits(self) -> torch.Tensor:
        ids = torch.tensor([self._probe_ids()], device=input_device(self._model))
        output = self._model(input_ids=ids, use_cache=False)
        return (output.logits.float() - output.logits.float().mean(-1, keepdim=True)).cpu()
