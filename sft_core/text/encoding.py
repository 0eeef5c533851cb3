"""From rendered text to ids, and the spans of them that carry the loss.

A prompt and its response are encoded apart. Encoded together, a token could straddle the two,
and the model would be trained on a prompt that it never gets at inference.
"""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from sft_core.errors import Unusable, excerpt
from sft_core.frozen import Frozen
from sft_core.settings import TooLong, TrainOn
from sft_core.text.profile import Profile
from sft_core.text.rendering import Passage, Rendered, Span

Ids = list[int]


class TokenizeSettings(Frozen):
    train_on: TrainOn
    max_length: int | None
    too_long: TooLong


class Masked(NamedTuple):
    ids: Ids
    spans: list[Span]

    @property
    def labels(self) -> Ids:
        labels = [-100] * len(self.ids)
        for start, end in self.spans:
            labels[start:end] = self.ids[start:end]
        return labels


class Encoded(NamedTuple):
    sequences: list[Masked]
    prompt_length: int
    """Of the last sequence's last turn."""
    choices: list[Ids]
    was_cut: bool


class OverLong(Unusable):
    """Counted apart from other rejections: the row is sound, and only a limit is in its way."""


class Encoder:
    def __init__(self, settings: TokenizeSettings, tokenizer_folder: Path) -> None:
        self._settings = settings
        self._profile = Profile.read(tokenizer_folder)
        self.tokenizer = Tokenizer.from_file(str(tokenizer_folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.no_padding()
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
            sequences = [
                sequence
                for passage in row.passages
                for sequence in self._chain(passage, prompts, answers, row.templated)
            ]
            try:
                results.append(self._mask(sequences, [answers[c] for c in row.choices], row, label))
            except Unusable as reason:
                results.append(reason)
        return results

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
    ) -> list[Masked]:
        """Turns share a sequence for as long as each prompt's ids continue the turn before."""
        first = [] if templated else list(self._profile.first_ids)
        sequences: list[Masked] = []
        for (start, end), prompt in zip(passage.responses, prompts, strict=False):
            if prompt[: len(first)] != first:
                prompt = first + prompt
            continues = sequences and prompt[: len(sequences[-1].ids)] == sequences[-1].ids
            earlier = sequences.pop().spans if continues else []
            ids = prompt + answers[passage.text[start:end]]
            sequences.append(Masked(ids, [*earlier, (len(prompt), len(ids))]))
        return sequences

    def _mask(
        self, sequences: list[Masked], choices: list[Ids], row: Rendered, label: int
    ) -> Encoded:
        ids, spans = sequences[-1]
        prompt_length = spans[-1][0]
        if not prompt_length:
            raise Unusable("the prompt has no tokens")
        if self._settings.train_on == "all":
            sequences[-1] = Masked(ids, [(0, len(ids))])
        elif self._settings.train_on == "choice":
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
