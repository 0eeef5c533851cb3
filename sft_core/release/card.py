"""The model card. A local path or a URL is given by its last part alone, as the rest is private."""

import json
from pathlib import PurePosixPath

from huggingface_hub import ModelCardData

from sft_core import markdown
from sft_core.locations import is_hub_id
from sft_core.settings import Recipe
from sft_core.store.champions import ModelPin
from sft_core.validation.report import validation_report
from sft_core.validation.validate import Validation


def model_card(recipe: Recipe, base: ModelPin, validation: Validation) -> str:
    is_adapter = recipe.lora.rank > 0
    metadata = ModelCardData(
        base_model=base.name if is_hub_id(base.name) else None,
        datasets=[path for path in recipe.data.path if is_hub_id(path)] or None,
        library_name="peft" if is_adapter else "transformers",
        pipeline_tag="text-generation",
        tags=["sft", "trl", *(["lora"] if is_adapter else [])],
    )
    revision = f" at {markdown.code(base.revision)}" if is_hub_id(base.name) else ""
    package, loader = (
        ("peft", "AutoPeftModelForCausalLM")
        if is_adapter
        else ("transformers", "AutoModelForCausalLM")
    )
    repo = json.dumps(recipe.publish.repo_id or ".")
    usage = (
        f"from {package} import {loader}\nfrom transformers import AutoTokenizer\n\n"
        f"model = {loader}.from_pretrained({repo})\n"
        f"tokenizer = AutoTokenizer.from_pretrained({repo})"
    )
    settings = {
        "data": recipe.data.model_dump(
            include={"prompt_template", "responses", "train_on"}
            if recipe.data.verdict
            else {"train_on"}
        ),
        "lora": recipe.lora.model_dump(),
        "train": recipe.train.model_dump(
            include={"epochs", "max_steps", "batch_size", "learning_rate", "seed", "extra"}
        ),
    }
    shown_settings = json.dumps(settings, indent=2, ensure_ascii=False)
    kind = "A LoRA adapter for" if is_adapter else "A fine-tune of"
    sections = (
        f"---\n{metadata.to_yaml()}\n---",
        f"# {markdown.code(recipe.name)}",
        f"{kind} {_shown(base.name)}{revision}, "
        f"trained on {', '.join(map(_shown, recipe.data.path))}.",
        f"## Evaluation\n\n{validation_report(validation)}",
        f"## Use\n\n{markdown.fenced(usage, 'python')}",
        f"## Settings\n\n{markdown.fenced(shown_settings, 'json')}",
    )
    return "\n\n".join(sections) + "\n"


def _shown(location: str) -> str:
    name = location if is_hub_id(location) else PurePosixPath(location.partition("?")[0]).name
    return markdown.code(name)
