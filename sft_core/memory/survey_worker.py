"""A worker that builds a model without weights, adds the recipe's LoRA, and measures its memory."""

import traceback
from contextlib import closing, suppress
from typing import Any

from sft_core.host.workers import serve_job
from sft_core.memory.footprint import Activations, Footprint
from sft_core.memory.measuring import count_weights, measure_activations
from sft_core.memory.skeleton import META, add_lora, as_on_device, skeleton
from sft_core.memory.survey import Survey, SurveyJob, SurveySettings
from sft_core.model import kernels
from sft_core.model.attention import Unsupported
from sft_core.model.lora import Targets
from sft_core.model.paths import PlainPath, TreePath
from sft_core.model.self_check import obstacle_in_config


def survey(job: SurveyJob) -> Survey:
    settings = job.settings
    kernels.configure(hub_kernels=False)
    model = skeleton(job.folder, settings.dtype, settings.attention, settings.trust_remote_code)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    # If the recipe has no LoRA, one is still counted, so that the forecast can advise using one.
    lora = settings.lora if settings.lora.rank else settings.lora.but(modules=("all-linear",))
    targets = Targets(lora, model)
    weights = count_weights(model, targets.names)
    if lora.rank:
        add_lora(model, targets)
    with as_on_device(settings.capability):
        kernels.keep_attention_linear(model, META)
        activations = _activations(model, settings, settings.longest or limit or 0)
    return Survey(
        footprint=Footprint(weights=weights, activations=activations),
        adapts=targets.describe() if lora.rank else None,
        longest=limit,
    )


def _activations(model: Any, settings: SurveySettings, longest: int) -> Activations | None:
    if settings.share_prefixes and not obstacle_in_config(model, longest):
        unsuited = (Unsupported, TypeError, ValueError, AttributeError, RuntimeError)
        with suppress(*unsuited), closing(TreePath(model)) as path:
            return measure_activations(path)
    try:
        return measure_activations(PlainPath(model))
    except (RuntimeError, ValueError, IndexError, TypeError):
        # Some models look at the values in their tensors, which a skeleton does not have.
        traceback.print_exc()
        return None


if __name__ == "__main__":
    serve_job(SurveyJob, lambda job: survey(job).model_dump(mode="json"))
