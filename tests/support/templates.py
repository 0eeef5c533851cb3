"""Every chat template that the installed TRL ships, each in a small tokenizer of its family."""

import json
import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from sft_core.text.profile import GENERATION_CONFIG, PROFILE, Profile

FOLDER = Path(str(distribution("trl").locate_file("trl/chat_templates")))
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja"))

# How a template's name begins → the model's EOS, and the other tokens at which it stops.
_STOPS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": ("<｜end▁of▁sentence｜>",),
    "gemma4|diffusion_gemma": ("<eos>", "<turn|>", "<|tool_response>"),
    "gemma": ("<eos>", "<end_of_turn>"),
    "glm": ("<|endoftext|>", "<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>", "<|endoftext|>"),
    "idefics|smolvlm": ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("〈|EOS|〉", "</assistant>"),
    "llama3": ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    "mistral|llava": ("</s>",),
    "muse": ("<|end_of_text|>", "<|eot|>"),
    "phi3|phi4_mini": ("<|endoftext|>", "<|end|>"),
    "": ("<|im_end|>", "<|endoftext|>"),
}
_MARKER = re.compile(r"<[|｜][\w▁/]+[|｜]?>|<\w+\|>|<start_of_turn>|\[/?THINK\]")


def source_of(name):
    return (FOLDER / f"{name}.jinja").read_text()


def stops_of(name):
    return next(stops for start, stops in _STOPS.items() if re.match(start, name))


@cache
def _tokenizer(stops, markers):
    """It has a token for each byte, so it needs no training."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens([AddedToken(each, normalized=False) for each in (*stops, *markers)])
    core.add_tokens([AddedToken(each, normalized=False) for each in ("<think>", "</think>")])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<bos>", eos_token=stops[0])


def tokenizer_of(name):
    """transformers' own, with that template. It is shared by the family, until the next call."""
    source = source_of(name)
    tokenizer = _tokenizer(stops_of(name), tuple(sorted(set(_MARKER.findall(source)))))
    tokenizer.chat_template = source
    return tokenizer


def save_tokenizer(name, folder, stops=None):
    """As the download step leaves it. Returns transformers' own, with that template."""
    tokenizer = tokenizer_of(name)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    ids = tokenizer.convert_tokens_to_ids(list(stops_of(name) if stops is None else stops))
    (folder / GENERATION_CONFIG).write_text(json.dumps({"eos_token_id": ids}))
    Profile.of(tokenizer, None).save(folder / PROFILE)
    return tokenizer
