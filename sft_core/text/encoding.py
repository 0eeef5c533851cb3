"""From rendered text to ids, and the spans of them that carry the loss.

A prompt and its response are encoded apart. Encoded together, a token could straddle the two,
and the model would be trained on a prompt that it never gets at inference.
"""

from collections.abc import Iterable, Sequence
from itertools import groupby
from pathlib import Path
from typing import NamedTuple, Self

from sft_core.base.errors import Unusable, excerpt
from sft_core.base.frozen import Frozen
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import TooLong, TrainOn
from sft_core.data.tables import Row, SetAside
from sft_core.text.exclusions import Span
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.rendering import Passage, Rendered

Ids = list[int]


class TokenizeSettings(Frozen):
    train_on: TrainOn
    max_length: int | None
    too_long: TooLong

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(train_on=data.train_on, max_length=data.max_length, too_long=data.too_long)


class Masked(NamedTuple):
    ids: Ids
    spans: list[Span]

    @property
    def labels(self) -> Ids:
        labels = [-100] * len(self.ids)
        for start, end in self.spans:
            labels[start:end] = self.ids[start:end]
        return labels


class _Chained(NamedTuple):
    sequence: Masked
    passage: Passage
    response: Span
    """The last one in it, as a span of the passage's text."""


class Encoded(NamedTuple):
    sequences: list[Masked]
    prompt_length: int
    """Of the last sequence's last turn."""
    choices: list[Ids]
    was_cut: bool


EncodedRow = tuple[Row | SetAside, Encoded | Unusable]


class OverLong(Unusable):
    """Counted apart from other rejections: the row is sound, and only a limit is in its way."""


class Encoder:
    def __init__(self, settings: TokenizeSettings, tokenizer_folder: Path) -> None:
        self._settings = settings
        self._profile = Profile.read(tokenizer_folder)
        self.tokenizer = load_tokenizer(tokenizer_folder)
        limits = (settings.max_length, self._profile.max_length)
        self.limit = min(filter(None, limits), default=None)
        # SentencePiece puts a space before a text's first word, which a response is not.
        self._newline, word, both = self._encode(["\n", "a", "\na"])
        self._marks_start = both != self._newline + word

    def encode(self, rows: Sequence[Rendered], labels: Sequence[int]) -> list[Encoded | Unusable]:
        turns = [(p.text, span) for row in rows for p in row.passages for span in p.responses]
        prompts = iter(self._encode([text[:start] for text, (start, _) in turns]))
        answers = self._continuations(
            [text[start:end] for text, (start, end) in turns]
            + [choice for row in rows for choice in row.choices]
        )
        results: list[Encoded | Unusable] = []
        for row, label in zip(rows, labels, strict=True):
            chains: list[_Chained] = []
            for passage in row.passages:
                chains += self._chain(passage, prompts, answers, row.templated)
            try:
                results.append(self._mask(chains, [answers[c] for c in row.choices], row, label))
            except Unusable as reason:
                results.append(reason)
        return results

    def encode_rows(self, rows: Sequence[Row | SetAside]) -> list[EncodedRow]:
        """For rows that the template step has rendered, or has set aside."""
        usable = [row for row in rows if isinstance(row, Row)]
        rendered = [Rendered.model_validate_json(row.body) for row in usable]
        encoded = iter(self.encode(rendered, [row.label for row in usable]))
        results = [next(encoded) if isinstance(row, Row) else Unusable(row.reason) for row in rows]
        return list(zip(rows, results, strict=True))

    def _encode(self, texts: list[str]) -> list[Ids]:
        encodings = self.tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _continuations(self, texts: list[str]) -> dict[str, Ids]:
        """The ids of each distinct text where it follows other text."""
        texts = list(dict.fromkeys(texts))
        if not self._marks_start:
            return dict(zip(texts, self._encode(texts), strict=True))
        skip = len(self._newline)
        return {
            text: ids[skip:] if ids[:skip] == self._newline else self._encode([text])[0]
            for text, ids in zip(texts, self._encode(["\n" + text for text in texts]), strict=True)
        }

    def _chain(
        self, passage: Passage, prompts: Iterable[Ids], answers: dict[str, Ids], templated: bool
    ) -> list[_Chained]:
        """Turns share a sequence for as long as each prompt's ids continue the turn before."""
        first = [] if templated else list(self._profile.first_ids)
        chains: list[_Chained] = []
        for (start, end), prompt in zip(passage.responses, prompts, strict=False):
            if prompt[: len(first)] != first:
                prompt = first + prompt
            before = chains[-1].sequence.ids if chains else None
            continues = before and prompt[: len(before)] == before
            earlier = chains.pop().sequence.spans if continues else []
            text = passage.text[start:end]
            ids = prompt + (answers[text] if start else self._opening(text, first))
            sequence = Masked(ids, [*earlier, (len(prompt), len(ids))])
            chains.append(_Chained(sequence, passage, (start, end)))
        return chains

    def _opening(self, text: str, first: Ids) -> Ids:
        """The ids of a text that follows nothing but `first`."""
        [ids] = self._encode([text])
        return ids[len(first) :] if ids[: len(first)] == first else ids

    def _without_excluded(self, sequence: Masked, passage: Passage, response: Span) -> Masked:
        """A token goes with its last character, since it may begin with the space before a word."""
        if not passage.excluded:
            return sequence
        start, end = response
        ends = self._token_ends(passage.text[:start])
        lead = "\n" * self._marks_start
        answer = self._token_ends(lead + passage.text[start:end])[len(ends) - len(sequence.ids) :]
        ends += [start + each - len(lead) for each in answer]
        is_excluded = bytearray(end + 1)
        for low, high in passage.excluded:
            is_excluded[low + 1 : high + 1] = b"\1" * (high - low)
        trained = [
            label != -100 and not is_excluded[max(at, 1)]
            for label, at in zip(sequence.labels, ends, strict=True)
        ]
        runs = (list(run) for kept, run in groupby(range(len(ends)), trained.__getitem__) if kept)
        return Masked(sequence.ids, [(run[0], run[-1] + 1) for run in runs])

    def _token_ends(self, text: str) -> list[int]:
        """An added token may swallow the white space after it, which is no part of its own."""
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        return [start + len(text[start:end].rstrip() or text[start:end]) for start, end in offsets]

    def _mask(
        self, chains: list[_Chained], choices: list[Ids], row: Rendered, label: int
    ) -> Encoded:
        sequences = [chained.sequence for chained in chains]
        ids, spans = sequences[-1]
        prompt_length = spans[-1][0]
        is_plain_text = chains[-1].response[0] == 0
        if not (prompt_length or is_plain_text):
            raise Unusable("the prompt has no tokens")
        if self._settings.train_on == "all" or is_plain_text:
            sequences[-1] = Masked(ids, [(0, len(ids))])
        sequences = [
            self._without_excluded(sequence, chained.passage, chained.response)
            for sequence, chained in zip(sequences, chains, strict=True)
        ]
        if self._settings.train_on == "choice":
            if not choices:
                raise Unusable("the row has no choices, which data.train_on=choice needs")
            choices = [choice[:1] for choice in choices]
            ids = ids[:prompt_length] + choices[label]
            sequences = [Masked(ids, [(prompt_length, len(ids))])]
        if len(set(map(tuple, choices))) < len(choices):
            raise Unusable(f"the choices share their first token: {excerpt(row.choices)}")

        longest = max(len(sequence.ids) for sequence in sequences)
        longest = max(longest, prompt_length + max(map(len, choices), default=0))
        if self.limit is None or longest <= self.limit:
            return Encoded(sequences, prompt_length, choices, was_cut=False)
        size = f"{longest:,} tokens, and the limit is {self.limit:,}"
        if self._settings.too_long == "drop":
            raise OverLong(f"the row is too long: {size}")
        if choices:
            raise OverLong(f"cutting the row would cut its verdict: {size}")
        cut = [_cut(sequence, self.limit) for sequence in sequences]
        if not (kept := [sequence for sequence in cut if sequence.spans]):
            raise OverLong(f"cutting the row would leave no trained token: {size}")
        return Encoded(kept, prompt_length, choices, was_cut=True)


def _cut(sequence: Masked, limit: int) -> Masked:
    spans = [(start, min(end, limit)) for start, end in sequence.spans if start < limit]
    return Masked(sequence.ids[:limit], spans)
