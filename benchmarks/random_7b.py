"""Saves random weights in the shape of DeepSeek-R1-Distill-Qwen-7B, with another's tokenizer."""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen2Config

CONFIG = Qwen2Config(
    vocab_size=152_064,
    hidden_size=3584,
    intermediate_size=18_944,
    num_hidden_layers=28,
    num_attention_heads=28,
    num_key_value_heads=4,
    max_position_embeddings=131_072,
)


def save(tokenizer: str, folder: str) -> None:
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(CONFIG, dtype=torch.bfloat16).save_pretrained(folder)
    AutoTokenizer.from_pretrained(tokenizer).save_pretrained(folder)


if __name__ == "__main__":
    save(*sys.argv[1:])
