"""Loading a model in a worker."""

from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoConfig, AutoModelForCausalLM, BitsAndBytesConfig
from transformers.utils import is_flash_attn_2_available

from sft_core.errors import BadInput
from sft_core.model.spec import ModelJob, Numerics, Runtime
from sft_core.text.token_rows import TokenRows


def load_model(
    folder: Path, numerics: Numerics, runtime: Runtime, device: str | None = None
) -> Any:
    """With no `device`, placing the model is left to DeepSpeed."""
    dtype = getattr(torch, numerics.dtype)
    options: dict[str, Any] = {"trust_remote_code": runtime.trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(folder, **options)
        if numerics.quantize:
            device = device or (f"cuda:{torch.cuda.current_device()}" if runtime.cuda else "cpu")
            options["quantization_config"] = BitsAndBytesConfig(
                load_in_4bit=True,
                bnb_4bit_quant_type="nf4",
                bnb_4bit_use_double_quant=True,
                bnb_4bit_compute_dtype=dtype,
            )
        model = AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            device_map=device and {"": device},
            attn_implementation=_attention(config, numerics, runtime),
            **options,
        )
    except (ValueError, ImportError) as error:
        if "trust_remote_code=True" in str(error):
            raise BadInput(
                "The model comes with code of its own. If you have read and trust it, set "
                "model.trust_remote_code=true."
            ) from None
        raise BadInput(f"The model does not load with these `model` settings: {error}") from None
    for module in model.modules():
        # On some CPUs, one pass in evaluation mode repacks 4-bit weights for inference, for good.
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def load_finished(job: ModelJob) -> Any:
    """For inference, with its adapter on."""
    model = load_model(
        job.weights, job.numerics, job.runtime, "cuda" if job.runtime.cuda else "cpu"
    )
    if job.adapter:
        model = PeftModel.from_pretrained(model, job.adapter, autocast_adapter_dtype=False)
    return model.eval()


def check_vocabulary(model: Any, rows: TokenRows) -> None:
    size = model.config.get_text_config().vocab_size
    if (highest := int(rows.ids.max())) >= size:
        raise BadInput(
            f"model.name: the rows use token {highest}, but the model has only {size} embeddings. "
            "Resize and train the embeddings of added tokens first, or use a template without them."
        )


def _attention(config: Any, numerics: Numerics, runtime: Runtime) -> str | None:
    """None leaves it to transformers, which takes SDPA where the model has it."""
    if runtime.attention != "auto":
        return runtime.attention
    kind = AutoModelForCausalLM._model_mapping.get(type(config), None)
    # Falcon claims to support it, and then raises in the first forward pass if it uses ALiBi.
    suits = getattr(kind, "_supports_flash_attn", False) and not getattr(config, "alibi", False)
    usable = runtime.cuda and numerics.dtype != "float32" and is_flash_attn_2_available()
    return "flash_attention_2" if suits and usable else None
