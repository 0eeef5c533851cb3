"""Merges, saves, loads what was saved, and compares its logits with those of base plus adapter."""

import gc
from typing import Any

import torch
from accelerate.utils import align_module_device, has_offloaded_params
from peft.tuners.lora import LoraLayer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer

from sft_core.base.errors import Failure
from sft_core.host.workers import heartbeat, serve_job
from sft_core.inference.merging import MergeJob
from sft_core.model.loading import load_finished
from sft_core.model.paths import input_device
from sft_core.model.self_check import ROUNDING
from sft_core.store.outputs import Figures
from sft_core.text.profile import GENERATION_CONFIG

_PROBE = "A train goes 60 km in 1.5 hours, so its speed is 60 / 1.5 = 40 km/h. Is that right?"
# A shard of a model that is offloaded has to fit in the CPU's memory.
_SHARD_SIZE = "5GB"


def merge(job: MergeJob) -> Figures:
    ids = Tokenizer.from_file(str(job.tokenizer / "tokenizer.json")).encode(_PROBE).ids
    model = load_finished(job)
    expected, allowed = _logits(model, ids), ROUNDING[model.dtype]
    _merged(model.get_base_model(), job).save_pretrained(job.output, max_shard_size=_SHARD_SIZE)
    (job.output / GENERATION_CONFIG).unlink(missing_ok=True)  # The export has the one to use.
    del model
    gc.collect()  # Its hooks refer to one another, and the copy needs the room.

    got = _logits(load_finished(job.but(weights=job.output, adapter=None)), ids)
    if not (difference := float((got - expected).norm() / expected.norm())) <= allowed:
        raise Failure(
            f"Once merged, the model's logits differ by {difference:.1%}. Publish the adapter "
            "(publish.merge=false), or merge in a wider model.dtype."
        )
    return {"logit_difference": difference}


def _merged(model: Any, job: MergeJob) -> Any:
    """A layer at a time. One that is offloaded goes back to the disk, so no more than it has to
    fit in memory."""
    adapted = {name: each for name, each in model.named_modules() if isinstance(each, LoraLayer)}
    for name, layer in adapted.items():
        base = layer.get_base_layer()
        with align_module_device(base):
            layer.merge(safe_merge=True)
            if job.split and has_offloaded_params(base):
                file = job.split.folder / f"{name}.safetensors"
                save_file({key: each.contiguous() for key, each in base.state_dict().items()}, file)
                base._hf_hook.weights_map = load_file(file)  # Mapped, and read when it is used.
        model.set_submodule(name, base)
        heartbeat()
    return model


@torch.no_grad()
def _logits(model: Any, ids: list[int]) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([ids], device=input_device(model))).logits.float()
    return (logits - logits.mean(-1, keepdim=True)).cpu()


if __name__ == "__main__":
    serve_job(MergeJob, merge)
