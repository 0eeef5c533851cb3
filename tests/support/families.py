"""Tiny models of the families that have a GGUF, each with its real kind of tokenizer."""

import io
import shutil
from pathlib import Path

import pytest
import sentencepiece
import torch
import transformers as hf
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers.convert_slow_tokenizer import TikTokenConverter

from tests.support.tokenizers import FAMILIES, real_template

needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="needs llama.cpp")

# Any English with digits, marks and blank lines will do, on which the rules for words differ.
_CORPUS = [
    (Path(__file__).parents[2] / "LICENSE").read_text(),
    "Yes\nNo\nYes No 12 345 6789.\n\n" * 40,
]
_SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.1}
_LLAMA_3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
_LLAMA_3 |= {"original_max_position_embeddings": 32, "rope_theta": 500.0}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}

# The config, its settings, and the chat template.
MODELS = {
    "llama": (hf.LlamaConfig, {"rope_parameters": _LLAMA_3, "attention_bias": True}, "llama3"),
    "mistral": (hf.MistralConfig, {"head_dim": 32}, "mistral"),
    "qwen2": (hf.Qwen2Config, {"tie_word_embeddings": True, "rope_parameters": _YARN}, "qwen2_5"),
    "qwen3": (hf.Qwen3Config, {"head_dim": 32}, "qwen3"),
}


def save_family(folder, family, template=None, **changes):
    kind, own, usual = MODELS[family]
    tokenizer = _sentencepiece(folder) if family == "mistral" else _byte_level(usual)
    tokenizer.chat_template = (
        template if "{" in (template or "") else real_template(template or usual)
    )
    sizes = _SIZES | {"vocab_size": len(tokenizer) + 7, "max_position_embeddings": 2048}
    torch.manual_seed(0)
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    model = hf.AutoModelForCausalLM.from_config(kind(**sizes | own | ends | changes))
    for each in model.parameters():  # Norms and biases start as constants, which hide a mix-up.
        each.data += 0.2 * torch.randn_like(each) * (each.dim() == 1)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _byte_level(template):
    bos, eos, special, added = FAMILIES[template]
    tokenizer = Tokenizer(models.BPE(ignore_merges=template == "llama3"))
    words = pre_tokenizers.Split(Regex(TikTokenConverter().pattern), "isolated")
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([words, as_bytes])
    if template != "llama3":
        tokenizer.pre_tokenizer = hf.Qwen2Tokenizer().backend_tokenizer.pre_tokenizer
        tokenizer.normalizer = hf.Qwen2Tokenizer().backend_tokenizer.normalizer
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=600,
        special_tokens=list(filter(None, (bos, eos, *special))),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    return hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token=bos, eos_token=eos)


def _sentencepiece(folder):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter("\n".join(_CORPUS).splitlines()),
        model_writer=(model := io.BytesIO()),
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    (own := folder.with_name("sentencepiece")).mkdir(exist_ok=True)
    (own / "tokenizer.model").write_bytes(model.getvalue())
    return hf.LlamaTokenizer.from_pretrained(own, add_bos_token=True)
