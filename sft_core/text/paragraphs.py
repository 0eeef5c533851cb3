"""Tokenizes each distinct paragraph of a batch once, with the ids that the whole texts would get.

Rows repeat a system prompt, an instruction and a question, and each prompt of a conversation
repeats the one before. A tokenizer first splits a text into words, and no token spans two words. So
a text may be cut wherever that split would cut it. Where that is, the tokenizer itself is asked.
"""

import re
from collections.abc import Sequence
from functools import cache
from itertools import chain

from tokenizers import Tokenizer

_BLANK_LINE = re.compile(r"\n\n(?<=[!-~]\n\n)(?=[!-~])")


class ParagraphTokenizer:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        # Added tokens are found before the split, and these could reach over a cut.
        self._may_cut = tokenizer.pre_tokenizer is not None and not any(
            token.lstrip or token.rstrip or "\n" in token.content
            for token in tokenizer.get_added_tokens_decoder().values()
        )
        self._cut_between = cache(self._find_cut)

    def encode(self, texts: Sequence[str]) -> list[list[int]]:
        by_text = list(map(self.paragraphs, texts))
        distinct = list(dict.fromkeys(chain.from_iterable(by_text)))
        encodings = self._tokenizer.encode_batch_fast(distinct, add_special_tokens=False)
        ids = {text: each.ids for text, each in zip(distinct, encodings, strict=True)}
        return [list(chain.from_iterable(map(ids.__getitem__, each))) for each in by_text]

    def paragraphs(self, text: str) -> list[str]:
        pieces, start = [], 0
        for blank_line in _BLANK_LINE.finditer(text) if self._may_cut else ():
            at = blank_line.start()
            if (offset := self._cut_between(text[at - 1], text[at + 2])) is not None:
                pieces.append(text[start : (start := at + offset)])
        return [*pieces, text[start:]]

    def _find_cut(self, last: str, first: str) -> int | None:
        """How far into a blank line between these two characters a text may be cut. GPT-2's split
        cuts before the line breaks, and Qwen's joins them to a full stop and cuts after them."""
        # Either character may belong to a special token, at which the split starts or ends.
        endings, openings = ("", last, f"a{last}", f" {last}"), ("", first, f"{first}a")
        for offset in (0, 2):
            if all(
                self._words(f"{ending}\n\n{opening}")
                == self._words(ending + "\n\n"[:offset]) + self._words("\n\n"[offset:] + opening)
                for ending in endings
                for opening in openings
            ):
                return offset
        return None

    def _words(self, text: str) -> list[str]:
        if self._tokenizer.normalizer is not None:
            text = self._tokenizer.normalizer.normalize_str(text)
        return [word for word, _ in self._tokenizer.pre_tokenizer.pre_tokenize_str(text)]
