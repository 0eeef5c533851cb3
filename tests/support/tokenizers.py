"""Real tokenizers, trained in a moment on a small vocabulary, around the real chat templates."""

from importlib.metadata import distribution

from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"

_QWEN = ("<|im_start|>", "<|im_end|>", "<|endoftext|>")
_QWEN_ADDED = ("<tool_call>", "</tool_call>", "<tool_response>", "</tool_response>")

# The template's name → BOS, EOS, other special tokens, and added tokens that are not special.
FAMILIES = {
    "deepseek_r1_distill": (
        "<｜begin▁of▁sentence｜>",
        "<｜end▁of▁sentence｜>",
        (),
        ("<｜User｜>", "<｜Assistant｜>", "<think>", "</think>"),
    ),
    "qwen2_5": (None, "<|im_end|>", _QWEN, _QWEN_ADDED),
    "qwen3": (None, "<|im_end|>", _QWEN, (*_QWEN_ADDED, "<think>", "</think>")),
    "llama3": (
        "<|begin_of_text|>",
        "<|end_of_text|>",
        ("<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"),
        (),
    ),
    "mistral": ("<s>", "</s>", (), ()),
    "gemma": ("<bos>", "<eos>", ("<start_of_turn>", "<end_of_turn>"), ()),
    None: ("<s>", "</s>", (), ()),
}
END_TOKENS = {name: eos for name, (_, eos, _, _) in FAMILIES.items()} | {
    "llama3": "<|eot_id|>",
    "gemma": "<end_of_turn>",
}

_CORPUS = [
    "## Instruction:\nCheck the proposed solution to the question below. Go through every step, "
    "and say whether all of them are correct.\n\n## Question:\n## Proposed Solution:\n",
    "Yes, I'm sure that every step is absolutely correct. True False Yes No",
    "No, I think there might be some mistakes in the proposed solution.",
    "user assistant system model hello world good bad answer \n\n\n 10 11 12",
] * 3


def real_template(name):
    return distribution("trl").locate_file(f"trl/chat_templates/{name}.jinja").read_text()


def tokenizer_for(template):
    """Mistral's marks the start of a text as SentencePiece does; the others are byte-level."""
    bos, eos, special, added = FAMILIES[template]
    tokenizer = Tokenizer(models.BPE())
    if template == "mistral":
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
        tokenizer.decoder = decoders.Metaspace(prepend_scheme="never")
        alphabet = [*map(chr, range(9, 256)), *"中文🙂"]
    else:
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        tokenizer.decoder = decoders.ByteLevel()
        alphabet = pre_tokenizers.ByteLevel.alphabet()
    specials = [token for token in (bos, eos, *special) if token]
    trainer = trainers.BpeTrainer(
        vocab_size=450, special_tokens=specials, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(_CORPUS, trainer)
    tokenizer.add_tokens([AddedToken(token, normalized=False) for token in added])
    if bos:
        tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, tokenizer.token_to_id(bos))]
        )
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        bos_token=bos,
        eos_token=eos,
        pad_token=eos,
        chat_template=template and real_template(template),
    )
