"""A tiny random model of any architecture that transformers ships, made by shrinking its default
config. Nothing of sft is used here."""

import re
from copy import deepcopy

import torch
import transformers as hf
from transformers.models.auto import modeling_auto as auto

CAUSAL = auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
# A multimodal checkpoint names the class that has its towers.
CLASSES = CAUSAL | auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
VOCABULARY = 512

_MOST_PARAMETERS = 30_000_000
_DEPTH = re.compile(
    r"(conf_)?(num_hidden_|num_|n_|(num_)?(de|en)coder_(num_)?)?layers?|depth|num_blocks"
    r"|num_layers_per_stack|n_(input|output|recurrent)_layers"
)
# The largest value of each size. The first pattern that matches its name decides.
_SIZES = {
    r"(?!.*(additional|ngram|audio|mel|shape|pronun|byte)).*vocab_size.*": VOCABULARY,
    r".*(vocab|vocab_size|vocab_size_base|codebook_size|num_embeddings|index_pool_size)": 128,
    r".*(key_value_heads|kv_heads|kv_n_heads|query_groups|num_key_heads)": 2,
    r".*heads?(_per_layer)?(?<!_head)|n_head": 4,
    r"qk_(nope|rope)_head_dim|rotary_dim": 8,
    r".*(head_?dim|d_head|dim_head|head_size|d_kv|kv_channels)": 16,
    r".*(_rank|lowrank|d_state|state_size)": 16,
    r"(?!.*shared).*(experts|expert_num)": 4,
    r"num_experts_per_tok(en)?|moe_topk|top_k_experts|moe_k": 2,
    r"sliding_window": 12,
    r"n_groups?|num_expert_group|topk_group|first_k_dense_replace|num_dense_layers": 1,
    r".*chunk_size|chunksize": 32,
    r"(?!.*(image|img|patch_size|window|merge|kernel|vocab|position|crop|block_size|pool|grid))"
    r".*(size|size_mlp|size_global|dim|channels?|width|per_layer_input)"
    r"|d_model|d_ff|dff|dim_ff|d_inner|n_embd": 64,
    r"position_embedding_size": 64,
}
# What the rules above cannot know.
_IMAGE_TOKENS = {"<image>": 500, "<|extra_200|>": 501, "IMGIMGAZ": 502, "<|visual token 0|>": 503}
_BLT_PARTS = "encoder_config", "decoder_config", "patcher_config"
_ALL_TOKENS = {"vocab_size": VOCABULARY}
_TWO_LAYERS = {"num_hidden_layers": 2}
_SPARSE_MLPS = {"mlp_layer_types": ["sparse"] * 2, **_TWO_LAYERS}
_THIRDS = {"rope_parameters": {"mrope_section": [2, 2, 4]}}
_HALF_ROTARY = {"rope_parameters": {"mrope_section": [2, 1, 1]}}
_COMPASS = {"rope_parameters": {"full_attention": {"rope_type": "default", "rope_theta": 1e4}}}
_COMPASS["rope_parameters"]["full_attention"]["mrope_section"] = [4, 2, 2]
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
_INDEXER |= {"indexer_budget": 64, "indexer_compress_ratio": 4}
_HYBRID = {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_hidden_layers": 4}
_HYBRID |= {"attention_hidden_size": 128, "attention_head_dim": 32}
_GEMMA4 = {"num_hidden_layers": 4, "num_kv_shared_layers": 2, "final_logit_softcapping": 30.0}
_GEMMA4 |= {"layer_types": ["sliding_attention", "full_attention"] * 2}
_GEMMA4 |= {"per_layer_config": {1: {"head_dim": 32}, 3: {"head_dim": 32}}}
_GEMMA4_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
_TEXT = {
    **dict.fromkeys(("cosmos3_edge", "ernie4_5_vl_moe", "paddleocr_vl", "qwen2_vl"), _THIRDS),
    **dict.fromkeys(("qwen2_5_vl", "qwen2_5_omni_thinker", "hunyuan_vl"), _THIRDS),
    **dict.fromkeys(("glm46v", "glm4v", "glm_ocr", "glmga"), _THIRDS),
    **dict.fromkeys(("glm4v_moe", "hy_v4_vl"), _HALF_ROTARY),
    "cohere_compass": _COMPASS,
    "deepseek_ocr2": {"mlp_layer_types": ["dense", "sparse"]},
    "diffusion_gemma": _GEMMA4_EXPERTS,
    "gemma4": _GEMMA4,
    "minimax_m3_vl": {"layer_types": ["full_attention", "indexed_attention"], "index_n_heads": 2}
    | _SPARSE_MLPS,
    "qwen4_exp": _INDEXER,
    "step3p7": {"sliding_window": 12},
}
_CHANGES = {name: {"text_config": text} for name, text in _TEXT.items()} | {
    "apertus1p5": {"image_token_offset": 256, "audio_token_offset": 384},
    "bamba": {"attn_layer_indices": [1]},
    "blt": _ALL_TOKENS | dict.fromkeys(_BLT_PARTS, _ALL_TOKENS),
    "chameleon": {"vocabulary_map": _IMAGE_TOKENS},
    "cohere_compass_text": _COMPASS,
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "num_hidden_layers": 4},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1},
    "emu3": {"vocabulary_map": _IMAGE_TOKENS},
    "falcon_h1": {"mamba_d_ssm": 64},
    "florence2": {"vision_config": {"embed_dim": [32] * 4}},
    "gemma4_text": {"enable_moe_block": True, **_GEMMA4_EXPERTS},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"], **_TWO_LAYERS},
    "granite4_vision": {"deepstack_layer_map": [[-1, 0]], "downsample_rate": "1/7"},
    "hrm_text": {"num_layers_per_stack": None, **_TWO_LAYERS},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, **_TWO_LAYERS},
    "kolibri1_1": {"index_layers": [1], "kv_source_layers": [0, 1], "mlp_only_layers": [0]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 8},
    "molmo2": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "molmo3": {"adapter_config": {"vision_feature_layer": [1, 0]}},
    "muse_spark": {"audio_config": {"hidden_sizes": [32] * 4}},
    "qwen4_exp_text": _INDEXER,
    "recurrent_gemma": {"num_hidden_layers": 3},
    "reformer": _ALL_TOKENS | {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"qk_dim_factor": 1.0},
    "xmod": {"default_language": "en_XX"},
    "zamba": _HYBRID,
    "zamba2": _HYBRID | {"hybrid_layer_ids": [1, 3], "mamba_headdim": 32},
}
_CHANGES["dory"]["layer_types"] = ["sliding_attention", "mlp", "full_attention", "mlp"]
_CHANGES["kolibri1_1"] |= {"layer_types": ["sliding_attention", "indexed_attention"]}
_CHANGES["kolibri1_1"] |= {"num_hidden_layers": 2, "index_num_heads": 2}


def tiny_config(model_type):
    kind = hf.CONFIG_MAPPING[model_type]
    fields = kind().to_dict()
    for name, tower in kind.sub_configs.items():  # Some have none by default.
        if fields.get(name) is None and tower is not hf.AutoConfig:
            fields[name] = tower().to_dict()
    return kind.from_dict(_merged(_shrunk(fields), deepcopy(_CHANGES.get(model_type, {}))))


def tiny(model_type):
    config, kind = tiny_config(model_type), getattr(hf, CLASSES[model_type])
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > _MOST_PARAMETERS:
            raise ValueError(f"shrunk, it still has {size:,} parameters")
    torch.manual_seed(0)
    model = kind(config).eval()
    with torch.no_grad():  # Weights that start at zero, such as gates, would hide a whole layer.
        for weight in model.parameters():
            if weight.is_floating_point():
                weight += torch.randn_like(weight) * 0.03
    return model


def _merged(fields, changes):
    for key, value in changes.items():
        is_part = isinstance(fields.get(key), dict) and key != "per_layer_config"
        fields[key] = _merged(fields[key], value) if is_part else value
    return fields


def _shrunk(fields):
    depths = [each for key, each in fields.items() if _DEPTH.fullmatch(str(key)) and each]
    depth = max((each for each in depths if type(each) is int), default=0)
    by_layer = {key: each for key, each in fields.items() if _is_by_layer(each, depth)}
    # The first layer of each kind, and the last.
    kinds = [str([each[n] for each in by_layer.values()]) for n in range(depth)]
    kept = sorted({*map(kinds.index, kinds), depth - 1})[-4:]
    small = {}
    for key, value in fields.items():
        if isinstance(value, dict):
            value = _shrunk(value)
        elif key in by_layer:
            value = [_size(key, value[n]) for n in kept]
        elif _DEPTH.fullmatch(str(key)) and type(value) is int:
            value = min(value, len(kept))
        elif isinstance(value, list) and re.search("layers|index|idxs|layer_ids", str(key)):
            indexes = all(type(each) is int for each in value)
            value = [kept.index(n) for n in value if n in kept] if indexes else value
        else:
            value = _size(str(key), value)
        small[key] = value
    if isinstance(own := fields.get("per_layer_config"), dict):
        small["per_layer_config"] = {
            kept.index(int(n)): _shrunk(each) for n, each in own.items() if int(n) in kept
        }
    return _consistent(small, fields)


def _is_by_layer(value, depth):
    is_range = value == list(range(depth))
    return isinstance(value, list) and len(value) == depth > 1 and not is_range


def _size(key, value):
    if re.fullmatch(r".*_token_(id|index)", key) and value is not None:
        # Ordinary text has none of these, so that it is never taken for an image.
        is_text = key.startswith(("bos", "eos", "pad", "decoder_start"))
        return 0 if is_text else VOCABULARY - 1 - sum(key.encode()) % 50
    largest = next((most for name, most in _SIZES.items() if re.fullmatch(name, key)), None)
    return min(value, largest) if largest and type(value) is int else value


def _consistent(small, fields):
    """Mend the sizes that depend on others."""

    def given(key, value):
        if small.get(key) is not None:
            small[key] = value

    if fields.get("num_key_value_heads") == fields.get("num_attention_heads"):
        given("num_key_value_heads", small.get("num_attention_heads"))
    if small.get("qk_rope_head_dim"):
        given("head_dim", 8 if fields.get("head_dim") == fields["qk_rope_head_dim"] else 16)
    if "is_decoder" in small and not small.get("is_encoder_decoder"):
        small["is_decoder"] = True
    for key, value in {"head_dim": 16, "num_key_value_heads": 2, "num_experts_per_tok": 2}.items():
        if small.get(key, value) is None:
            small[key] = value
    given("num_kv_shared_layers", 0)
    given("mamba_n_heads", 8)
    return small
