"""Tiny models with random weights, in the architectures that the recipes use."""

import json

import torch
import transformers as hf

_SIZES = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_GROUPED = {**_SIZES, "num_key_value_heads": 2, "intermediate_size": 64}
_GEMMA = {**_GROUPED, "head_dim": 8, "query_pre_attn_scalar": 8, "sliding_window": 7}

CONFIGS = {
    "llama": (hf.LlamaConfig, _GROUPED),
    "qwen2": (hf.Qwen2Config, _GROUPED),
    "gpt_neox": (hf.GPTNeoXConfig, {**_SIZES, "intermediate_size": 64}),
    "gpt2": (hf.GPT2Config, {**_SIZES, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}),
    "falcon": (
        hf.FalconConfig,
        {**_SIZES, "alibi": True, "bias": True, "multi_query": False, "parallel_attn": False},
    ),
    "mistral": (hf.MistralConfig, {**_GROUPED, "sliding_window": 16}),
    "gemma2": (
        hf.Gemma2Config,
        {**_GEMMA, "attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    ),
    "gemma3_text": (
        hf.Gemma3TextConfig,
        {**_GEMMA, "layer_types": ["sliding_attention", "full_attention"]},
    ),
    "qwen3_moe": (
        hf.Qwen3MoeConfig,
        {**_GROUPED, "moe_intermediate_size": 32, "num_experts": 8, "num_experts_per_tok": 2},
    ),
    "gpt_oss": (
        hf.GptOssConfig,
        {**_GROUPED, "head_dim": 8, "num_local_experts": 8, "sliding_window": 5},
    ),
    "granite": (hf.GraniteConfig, {**_GROUPED, "logits_scaling": 4.0}),
    "llama4_text": (
        hf.Llama4TextConfig,
        {**_GROUPED, "head_dim": 8, "intermediate_size_mlp": 64, "attention_chunk_size": 16},
    ),
    "lfm2": (hf.Lfm2Config, {**_GROUPED, "layer_types": ["conv", "full_attention"]}),
}


def tiny_model(architecture, vocab_size=64, **changes):
    kind, sizes = CONFIGS[architecture]
    torch.manual_seed(0)
    # Weights this large make attention far from uniform, so that a wrong mask shows.
    defaults = {
        "initializer_range": 0.2,
        "bos_token_id": 0,
        "eos_token_id": 0,
        "pad_token_id": None,
    }
    config = kind(vocab_size=vocab_size, **defaults | sizes | changes)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def tiny_gemma3(vocab_size=64):
    """With its vision tower."""
    torch.manual_seed(0)
    text = {**_GROUPED, "head_dim": 8, "vocab_size": vocab_size, "initializer_range": 0.1}
    text |= {"sliding_window": 7, "layer_types": ["sliding_attention", "full_attention"]}
    vision = {**_SIZES, "intermediate_size": 32, "image_size": 32}
    config = hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4)
    return hf.AutoModelForCausalLM.from_config(config).eval()


def save_model(folder, architecture, tokenizer, **changes):
    tiny_model(architecture, len(tokenizer), **changes).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def own_losses(model, sequence):
    """The loss of each target, from one row alone through the unchanged model."""
    ids = torch.tensor(sequence.ids, dtype=torch.long, device=model.device)
    targets = torch.tensor(sequence.targets, device=model.device)
    logits = model(input_ids=ids[None], use_cache=False).logits[0]
    return torch.nn.functional.cross_entropy(
        logits[targets - 1].float(), ids[targets], reduction="none"
    )


def with_own_code(folder):
    """Make a saved Llama into an architecture that only the code in its folder knows."""
    (folder / "own.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'own'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "own", "architectures": ["Model"], "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder
