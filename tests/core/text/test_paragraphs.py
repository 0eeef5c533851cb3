"""Cutting a text into paragraphs never changes its ids."""

import inspect
from random import Random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, normalizers, trainers
from tokenizers import pre_tokenizers as splits
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import TikTokenConverter
from transformers.models.qwen2.tokenization_qwen2 import PRETOKENIZE_REGEX

from sft_core.text.encoding import ParagraphTokenizer
from tests.support.tokenizers import SMOL

BITS = [*"aZ07.?'/#<> \t\r\n\u0301é中🙂\xa0", *["\n\n"] * 8, "'s", "the", "123", "<|endoftext|>"]
LLAMA_3 = inspect.signature(TikTokenConverter).parameters["pattern"].default


def texts(seed, count=3000):
    random = Random(seed)
    return ["".join(random.choices(BITS, k=random.randrange(16))) for _ in range(count)]


def by_regex(pattern):
    bytewise = splits.ByteLevel(add_prefix_space=False, use_regex=False)
    return splits.Sequence([splits.Split(Regex(pattern), "isolated"), bytewise])


def trained(split, normalizer=None, added=()):
    """On texts like the test's, so that it has a token for whatever its split lets one span."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer, tokenizer.normalizer = split, normalizer
    options = {"vocab_size": 3000, "special_tokens": ["<|endoftext|>"], "show_progress": False}
    tokenizer.train_from_iterator(texts(1), trainers.BpeTrainer(**options))
    tokenizer.add_tokens(list(added))
    return tokenizer


def published(name):
    return AutoTokenizer.from_pretrained(name).backend_tokenizer


@pytest.mark.parametrize(
    ("build", "cuts"),
    [
        pytest.param(lambda: published(SMOL), True, id="smollm2"),
        pytest.param(lambda: published("EleutherAI/pythia-160m"), None, id="pythia"),
        pytest.param(
            lambda: trained(by_regex(PRETOKENIZE_REGEX), normalizers.NFC()), True, id="qwen"
        ),
        pytest.param(lambda: trained(by_regex(LLAMA_3)), True, id="llama3"),
        pytest.param(
            lambda: trained(by_regex(LLAMA_3.replace(r"+[\r\n]*", r"+[\r\n/]*"))),
            True,
            id="slashes",
        ),
        pytest.param(lambda: trained(splits.ByteLevel(add_prefix_space=True)), False, id="space"),
        pytest.param(lambda: trained(splits.Metaspace(prepend_scheme="first")), False, id="spm"),
        pytest.param(lambda: trained(None, normalizers.Prepend("▁")), False, id="no-split"),
        pytest.param(lambda: trained(by_regex(LLAMA_3), normalizers.Strip()), False, id="strip"),
        pytest.param(
            lambda: trained(by_regex(LLAMA_3), added=[AddedToken("#", lstrip=True)]),
            False,
            id="lstrip",
        ),
        pytest.param(lambda: trained(by_regex(LLAMA_3), added=["a\n\nZ"]), False, id="added"),
    ],
)
def test_the_ids_are_those_of_the_whole_text(build, cuts):
    ours, batch = ParagraphTokenizer(tokenizer := build()), texts(0)
    expected = tokenizer.encode_batch(batch, add_special_tokens=False)

    assert ours.encode(batch) == [each.ids for each in expected]
    assert cuts in (None, len(ours.paragraphs("Is it?\n\nIt is\n\n## So")) == 3)
