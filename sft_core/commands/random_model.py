"""A worker that writes a model with random weights, and a tokenizer for it, from a config."""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from sft_core.commands.smoke_test import TOKENS, RandomModelJob
from sft_core.host.watchdog import heartbeat
from sft_core.host.workers import serve_job
from sft_core.model.loading import build_meta_model
from sft_core.store import Figures
from sft_core.text.profile import PROFILE, Profile

_Tensors = Iterator[tuple[str, torch.Tensor]]
_SHARD_BYTES = 2 << 30
# Drawing 7 billion numbers takes minutes, so large matrices repeat these. A prime, so that no two
# of a matrix's rows are alike.
_POOL = 16_777_259


def write(job: RandomModelJob) -> Figures:
    job.weights.mkdir()
    for file in job.files:
        shutil.copyfile(file, job.weights / file.name)
    config = job.weights / "config.json"
    config.write_text(json.dumps(_plain(json.loads(config.read_bytes()))))
    model = build_meta_model(job.weights, job.dtype, trust_remote_code=job.trust_remote_code)
    _save(_random_tensors(model), job.weights)
    _save_tokenizer(job.tokenizer)
    return {}


def _plain(config: dict[str, Any]) -> dict[str, Any]:
    """The config without quantization, and without dropout, which would make the paths differ."""
    return {
        key: _plain(value) if isinstance(value, dict) else 0.0 if _is_dropout(key, value) else value
        for key, value in config.items()
        if key != "quantization_config"
    }


def _is_dropout(key: str, value: object) -> bool:
    return isinstance(value, float) and ("dropout" in key or key.endswith("pdrop"))


def _random_tensors(model: Any) -> _Tensors:
    """Random weights, made a module at a time, so the model may be larger than the CPU's memory."""
    torch.manual_seed(0)
    count = sum(each.numel() for each in model.parameters())
    pool = torch.randn(min(_POOL, count)).to(model.dtype)
    parameters = dict(model.named_parameters())  # Of tied ones, only the first.
    stored = model.state_dict().keys() & {*parameters, *dict(model.named_buffers())}
    for prefix, module in model.named_modules():
        own = [*module.named_parameters(prefix, False), *module.named_buffers(prefix, False)]
        if not (names := [name for name, _ in own if name in stored]):
            continue
        with torch.no_grad():
            module.to_empty(device="cpu", recurse=False)
            tensors = {name: getattr(module, name.rpartition(".")[2]).zero_() for name in names}
            if all(each.dim() < 2 for each in tensors.values()):
                model._init_weights(module)  # A norm's neutral weight is 1 or 0, by the model.
            for tensor in (each for each in tensors.values() if each.dim() > 1):
                # At this scale attention is far from uniform, so a wrong mask shows.
                drawn = pool.roll(int(torch.randint(len(pool), ()))) * tensor.shape[-1] ** -0.5
                for piece in tensor.view(-1).split(len(pool)):
                    piece.copy_(drawn[: len(piece)])
        yield from ((name, tensor.detach()) for name, tensor in tensors.items())
        module.to_empty(device="meta", recurse=False)
        heartbeat()


def _save(tensors: _Tensors, folder: Path) -> None:
    files: dict[str, str] = {}
    while shard := dict(_take_bytes(_SHARD_BYTES, tensors)):
        save_file(shard, folder / (name := f"model-{len(files)}.safetensors"))
        files |= dict.fromkeys(shard, name)
    index = {"metadata": {}, "weight_map": files}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _take_bytes(size: int, tensors: _Tensors) -> _Tensors:
    while size > 0 and (named := next(tensors, None)):
        size -= named[1].nbytes
        yield named


def _save_tokenizer(folder: Path) -> None:
    words = {"<end>": 0, "a": 1} | {f"w{number}": number for number in range(2, TOKENS)}
    by_word = Tokenizer(models.WordLevel(words, unk_token="<end>"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=by_word, eos_token="<end>")
    tokenizer.save_pretrained(folder)
    Profile.of(tokenizer, None).save(folder / PROFILE)


if __name__ == "__main__":
    serve_job(RandomModelJob, write)
