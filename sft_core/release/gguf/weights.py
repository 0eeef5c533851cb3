"""Writing a model's GGUF file: which architectures llama.cpp computes as transformers does, and
under what names and in what order it expects their weights."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors import safe_open

from sft_core.base.errors import BadInput
from sft_core.release.gguf.prompts import GgufPrompts
from sft_core.release.gguf.vocabulary import Vocabulary

if TYPE_CHECKING:
    from gguf import GGUFWriter
    from torch import Tensor

# transformers' name of each family, and llama.cpp's.
_ARCHITECTURES = {"llama": "llama", "mistral": "llama", "qwen2": "qwen2", "qwen3": "qwen3"}
_ROPES = {"llama": ("default", "linear", "llama3"), "qwen2": ("default", "linear", "yarn")}
_ROPES["qwen3"] = _ROPES["qwen2"]


def architecture_of(config: Mapping[str, Any]) -> str:
    """From a config.json. Raises `BadInput` for a model that cannot be written."""
    if not (architecture := _ARCHITECTURES.get(kind := config.get("model_type", ""))):
        raise BadInput(
            f"it is a {kind}, and sft writes only Llama, Mistral, Qwen2 and Qwen3 models"
        )
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (scaling := rope.get("rope_type") or rope.get("type") or "default") not in _ROPES[
        architecture
    ]:
        raise BadInput(f"its positions are scaled by {scaling}, which sft does not write")
    if (activation := config.get("hidden_act", "silu")) != "silu":
        raise BadInput(f"its activation is {activation}, where llama.cpp would compute SiLU")
    return architecture


def write_gguf(
    weights: Path, prompts: GgufPrompts, kind: str | None, name: str, file: Path
) -> None:
    """`kind` is F32, F16 or BF16, or by default the one that loses nothing of these weights. It
    imports torch, and holds one tensor in memory at a time."""
    import gguf
    from transformers import AutoConfig

    architecture = architecture_of(json.loads((weights / "config.json").read_bytes()))
    config, writer = AutoConfig.from_pretrained(weights), gguf.GGUFWriter(file, architecture)
    shards = [safe_open(each, "pt") for each in sorted(weights.glob("*.safetensors"))]
    stored = {key: shard for shard in shards for key in shard.keys()}  # noqa: SIM118
    embeddings = stored[key := "model.embed_tokens.weight"].get_slice(key)
    kind = kind or embeddings.get_dtype()

    writer.add_name(name)
    writer.add_file_type(gguf.LlamaFileType["ALL_F32" if kind == "F32" else f"MOSTLY_{kind}"])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    _describe(writer, config)
    Vocabulary(prompts.tokenizer).add_to(writer, prompts, size=embeddings.get_shape()[0])

    extra = _rope_factors(config)
    for key, values in extra.items():
        writer.add_tensor_info(key, values.shape, values.dtype, values.nbytes)
    names = gguf.get_tensor_name_map(
        gguf.MODEL_ARCH[architecture.upper()], config.num_hidden_layers
    )
    kinds = {}
    for key, shard in stored.items():
        if not (own := names.get_name(key, try_suffixes=(".weight", ".bias"))):
            raise BadInput(f"The model has the weight {key}, for which a GGUF has no place.")
        shape = shard.get_slice(key).get_shape()
        kinds[key] = kind if len(shape) > 1 else "F32"  # llama.cpp needs that of norms and biases.
        size = int(np.prod(shape)) * (4 if kinds[key] == "F32" else 2)
        writer.add_tensor_info(
            own, shape, np.dtype("f4"), size, gguf.GGMLQuantizationType[kinds[key]]
        )

    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for values in extra.values():
        writer.write_tensor_data(values)
    for key, shard in stored.items():
        tensor = shard.get_tensor(key)
        if architecture == "llama" and (".q_proj." in key or ".k_proj." in key):
            tensor = _interleaved(tensor, _head_width(config))
        writer.write_tensor_data(_as_array(tensor, kinds[key]))
    writer.close()


def _describe(writer: "GGUFWriter", config: Any) -> None:
    from gguf import RopeScalingType

    # llama.cpp has no sliding window for these families, and within one it makes no difference.
    window = getattr(config, "sliding_window", None)
    writer.add_context_length(min(filter(None, (config.max_position_embeddings, window))))
    writer.add_block_count(config.num_hidden_layers)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(_head_width(config))
    rope = config.rope_parameters
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] in ("linear", "yarn"):
        writer.add_rope_scaling_type(RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
    if rope["rope_type"] == "yarn":
        writer.add_rope_scaling_orig_ctx_len(rope["original_max_position_embeddings"])


def _rope_factors(config: Any) -> dict[str, np.ndarray]:
    """Llama 3 slows each frequency down by a factor of its own, which a GGUF has as a tensor."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    if (rope := config.rope_parameters)["rope_type"] != "llama3":
        return {}
    scaled, _ = ROPE_INIT_FUNCTIONS["llama3"](config)
    plain = rope["rope_theta"] ** -(np.arange(len(scaled)) / len(scaled))
    return {"rope_freqs.weight": (plain / scaled.numpy()).astype(np.float32)}


def _head_width(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _interleaved(projection: "Tensor", width: int) -> "Tensor":
    """transformers rotates each row of a head's first half with one of its second half. For a
    Llama, llama.cpp rotates neighbours."""
    return projection.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)


def _as_array(tensor: "Tensor", kind: str) -> np.ndarray:
    import torch

    dtype = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}[kind]
    return tensor.to(dtype).contiguous().view(torch.uint8).numpy()
