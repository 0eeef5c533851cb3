"""A worker that builds a model without weights, adds the recipe's LoRA, and measures its memory."""

import traceback
from contextlib import closing, suppress
from typing import Any

import torch

from sft_core.config.settings import LoraSettings
from sft_core.host.workers import serve_job
from sft_core.memory.footprint import Activations, Footprint
from sft_core.memory.measuring import count_weights, measure_activations
from sft_core.memory.skeleton import META, add_lora, as_on_device, skeleton
from sft_core.memory.survey import Survey, SurveyJob, SurveySettings
from sft_core.model import kernels
from sft_core.model.attention import Unsupported
from sft_core.model.layers import freeze_towers
from sft_core.model.lora import Targets
from sft_core.model.lora_names import extras_of
from sft_core.model.paths import ModelPath, PlainPath, TreePath
from sft_core.model.routing import Router, check_router_loss
from sft_core.model.self_check import obstacle_in_config
from sft_core.model.suitability import (
    check_continues_text,
    check_trains_on_any_length,
    claims_to_be_causal,
)

_MOST_RANDOM_WEIGHTS = 1_000_000_000


def survey(job: SurveyJob) -> Survey:
    settings = job.settings
    kernels.configure(hub_kernels=False)
    model = skeleton(job.folder, settings.dtype, settings.attention, settings.trust_remote_code)
    _check_suitability(model, job)
    limit = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    lora, adapts = settings.lora, None
    if lora.rank:
        add_lora(model, targets := Targets(lora, model))
        adapts = targets.describe()
    else:
        freeze_towers(model)
    adapts_experts = bool(lora.rank) and "experts" in extras_of(lora.modules, job.folder)
    # How many experts a token goes to has no bearing on what the router's loss keeps.
    router = Router(1) if check_router_loss(model, settings.router_loss, adapts_experts) else None
    with as_on_device(settings.capability):
        kernels.keep_attention_linear(model, META)
        activations = _activations(model, settings, router, settings.longest or limit or 0)
    if not lora.rank:  # One is still counted, so that the forecast can advise using one.
        lora = LoraSettings(rank=1)
        add_lora(model, Targets(lora, model))
    footprint = Footprint(weights=count_weights(model, lora.rank), activations=activations)
    return Survey(footprint=footprint, adapts=adapts, longest=limit)


def _check_suitability(model: Any, job: SurveyJob) -> None:
    """Only values show for sure whether a model looks ahead. So one that does not say that it is
    causal is built with random weights, if that is cheap."""
    if not claims_to_be_causal(model) and model.num_parameters() < _MOST_RANDOM_WEIGHTS:
        trust = job.settings.trust_remote_code
        model = skeleton(job.folder, "float32", trust_remote_code=trust, device=torch.device("cpu"))
    check_continues_text(model)
    check_trains_on_any_length(model)


def _activations(
    model: Any, settings: SurveySettings, router: Router | None, longest: int
) -> Activations | None:
    def measured(path: ModelPath) -> Activations:
        path.router = router
        return measure_activations(path)

    if settings.share_prefixes and not obstacle_in_config(model, longest):
        unsuited = (Unsupported, TypeError, ValueError, AttributeError, RuntimeError)
        with suppress(*unsuited), closing(TreePath(model)) as path:
            return measured(path)
    try:
        return measured(PlainPath(model))
    except (RuntimeError, ValueError, IndexError, TypeError):
        # Some models look at the values in their tensors, which a skeleton does not have.
        traceback.print_exc()
        return None


if __name__ == "__main__":
    serve_job(SurveyJob, lambda job: survey(job).model_dump(mode="json"))
