"""Merges, saves, loads what was saved, and compares its logits with those of base plus adapter."""

from typing import Any

import torch
from tokenizers import Tokenizer

from sft_core.errors import Failure
from sft_core.model.loading import load_finished
from sft_core.model.paths import input_device
from sft_core.model.self_check import ROUNDING
from sft_core.release.merging import MergeJob
from sft_core.store.outputs import Figures
from sft_core.text.profile import GENERATION_CONFIG
from sft_core.workers import serve_job

_PROBE = "A train goes 60 km in 1.5 hours, so its speed is 60 / 1.5 = 40 km/h. Is that right?"


def merge(job: MergeJob) -> Figures:
    ids = Tokenizer.from_file(str(job.tokenizer / "tokenizer.json")).encode(_PROBE).ids
    model = load_finished(job)
    expected, allowed = _logits(model, ids), ROUNDING[model.dtype]
    model.merge_and_unload(safe_merge=True).save_pretrained(job.output)
    (job.output / GENERATION_CONFIG).unlink(missing_ok=True)  # The export has the one to use.
    del model

    got = _logits(load_finished(job.but(weights=job.output, adapter=None)), ids)
    if not (difference := float((got - expected).norm() / expected.norm())) <= allowed:
        raise Failure(
            f"Once merged, the model's logits differ by {difference:.1%}. Publish the adapter "
            "(publish.merge=false), or merge in a wider model.dtype."
        )
    return {"logit_difference": difference}


@torch.no_grad()
def _logits(model: Any, ids: list[int]) -> torch.Tensor:
    logits = model(input_ids=torch.tensor([ids], device=input_device(model))).logits.float()
    return (logits - logits.mean(-1, keepdim=True)).cpu()


if __name__ == "__main__":
    serve_job(MergeJob, merge)
