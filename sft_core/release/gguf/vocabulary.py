"""A model's tokenizer in llama.cpp's terms.

A GGUF holds the tokens, but only the name of the rule that splits a text into words. Under a wrong
name a model loads, and gets other ids than it was trained on. So the name is found by trying each
rule against the trained tokenizer, which is not always as its base model's files describe it.
"""

import json
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tokenizers import Regex
from tokenizers.pre_tokenizers import ByteLevel, Digits, PreTokenizer, Sequence, Split

from sft_core.base.errors import BadInput
from sft_core.release.gguf.prompts import GgufPrompts
from sft_core.text.profile import load_tokenizer

if TYPE_CHECKING:
    from gguf import GGUFWriter

_SUFFIX = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD, _SPACES = r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"
_MARKS = r" ?[^\s\p{L}\p{N}]+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_PATTERNS = {
    "qwen2": (_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}", _MARKS + r"[\r\n]*", _SPACES),
    "llama-bpe": (_SUFFIX, _LEAD + r"\p{L}+", r"\p{N}{1,3}", _MARKS + r"[\r\n]*", _SPACES),
    "tekken": (
        *(f"{_LEAD}{_UPPER}*{_LOWER}+", f"{_LEAD}{_UPPER}+{_LOWER}*"),
        *(r"\p{N}", _MARKS + r"[\r\n/]*", _SPACES),
    ),
}
_TELLING = (
    "We'LL see: it's 1234567.89, or 12 3 (x_y)!\n\n3. camelCase HTTPServer\t\ttab  two   \r\n"
    "a.\n/b $5 --> naïve 中文 🙂\n \n"
)
_BYTE = re.compile(r"<0x[0-9A-F]{2}>")
_SPACE = "\N{LOWER ONE EIGHTH BLOCK}"


class Vocabulary:
    def __init__(self, tokenizer: Path) -> None:
        """Raises `BadInput` for a tokenizer that llama.cpp has no equal of."""
        self._tokenizer = load_tokenizer(tokenizer)
        self._model = json.loads(self._tokenizer.to_str())["model"]
        self._is_sentencepiece = _SPACE in "".join(self._tokenizer.encode("a b").tokens)
        if self._model["type"] != "BPE":
            raise BadInput(f"its tokenizer is of the kind {self._model['type']}, and not BPE")
        self._rule = "default" if self._is_sentencepiece else self._rule_of_words()

    def add_to(self, writer: "GGUFWriter", prompts: GgufPrompts, size: int) -> None:
        """`size` is the number of embeddings, which may be more than there are tokens."""
        from gguf import TokenType

        tokenizer = self._tokenizer
        added, unknown = tokenizer.get_added_tokens_decoder(), self._model.get("unk_token")
        tokens = [tokenizer.id_to_token(each) for each in range(size)]

        def kind(number: int, token: str | None) -> TokenType:
            if token is None:
                return TokenType.UNUSED
            if token == unknown:
                return TokenType.UNKNOWN
            if number in added:
                is_control = added[number].special or number in prompts.ends
                return TokenType.CONTROL if is_control else TokenType.USER_DEFINED
            is_byte = self._is_sentencepiece and _BYTE.fullmatch(token)
            return TokenType.BYTE if is_byte else TokenType.NORMAL

        writer.add_tokenizer_model("llama" if self._is_sentencepiece else "gpt2")
        writer.add_tokenizer_pre(self._rule)
        writer.add_token_list([token or f"[PAD{n}]" for n, token in enumerate(tokens)])
        writer.add_token_types([kind(*each) for each in enumerate(tokens)])
        if self._is_sentencepiece:
            writer.add_token_scores(self._scores(tokens))
            writer.add_add_space_prefix(self._adds_space(prompts.sample()))
        else:
            writer.add_token_merges([" ".join(pair) for pair in self._model["merges"]])
        # Those beyond three are known to llama.cpp by their text, or stop only under Ollama.
        adders = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, end in zip(adders, prompts.ends, strict=False):
            add(end)
        writer.add_bos_token_id(prompts.bos)
        writer.add_add_bos_token(bool(prompts.first_ids))
        writer.add_add_eos_token(False)
        if template := prompts.jinja():
            writer.add_chat_template(template)

    def _rule_of_words(self) -> str:
        def words(splitter: PreTokenizer) -> list[str]:
            return [word for word, _ in splitter.pre_tokenize_str(_TELLING)]

        gpt2 = ByteLevel(add_prefix_space=False)
        as_bytes = ByteLevel(add_prefix_space=False, use_regex=False)
        rules = {"gpt-2": gpt2, "smollm": Sequence([Digits(individual_digits=True), gpt2])}
        for name, parts in _PATTERNS.items():
            rules[name] = Sequence([Split(Regex("|".join(parts)), "isolated"), as_bytes])
        own = self._tokenizer.pre_tokenizer
        for name, splitter in rules.items():
            if own and words(splitter) == words(own):
                # The two differ only in that Llama 3 takes a word whole if it is a token.
                return "dbrx" if name == "llama-bpe" and not self._model["ignore_merges"] else name
        raise BadInput("its tokenizer splits a text into words by a rule that sft has no name for")

    def _scores(self, tokens: list[str | None]) -> list[float]:
        """llama.cpp joins the neighbours whose token has the best score: the earliest merge's."""
        merges = self._model["merges"]
        ranks = {left + right: rank for rank, (left, right) in reversed(list(enumerate(merges)))}
        return [-float(ranks.get(token, len(merges))) for token in tokens]

    def _adds_space(self, text: str) -> bool:
        """llama.cpp puts one before a text and after each special token, or does neither."""
        tokens = self._tokenizer.encode(text, add_special_tokens=False).tokens
        return "".join(tokens).count(_SPACE) > text.count(" ") + text.count(_SPACE)
