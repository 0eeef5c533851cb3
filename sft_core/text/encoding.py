"""`Encoder`: from rendered text to token ids, and the spans of them that carry the loss.

A prompt and its response are encoded apart. Encoded together, a token could straddle the two,
and the model would be trained on a prompt that it never gets at inference.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache
from itertools import chain, groupby
from os.path import commonprefix
from pathlib import Path
from typing import Literal, NamedTuple, Self

from tokenizers import Tokenizer

from sft_core.base.errors import Unusable, excerpt
from sft_core.base.frozen import Frozen
from sft_core.config.settings import DataSettings
from sft_core.config.settings.data import TooLong, TrainOn
from sft_core.data.tables import NO_LABEL, Row, SetAside
from sft_core.objectives.base import EncodedQuery
from sft_core.text.exclusions import Span
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.rendering import OverLong, Passage, Rendered

_BLANK_LINE = re.compile(r"\n\n(?<=[!-~]\n\n)(?=[!-~])")

Ids = list[int]


class TokenizeSettings(Frozen):
    train_on: TrainOn
    max_length: int | None
    too_long: TooLong
    is_mix: Literal[True] | None = None
    """With `choice`, a mix may also have rows without choices, whose responses are trained."""

    @classmethod
    def of(cls, data: DataSettings) -> Self:
        return cls(
            train_on=data.train_on,
            max_length=data.max_length,
            too_long=data.too_long,
            is_mix=True if data.sources and data.train_on == "choice" else None,
        )


class Masked(NamedTuple):
    """A sequence of token ids, and the spans of it that carry the loss."""

    ids: Ids
    spans: list[Span]

    @classmethod
    def continuing(cls, prompt: Ids, choice: Ids) -> Self:
        """The prompt followed by a choice, with only the choice to be predicted."""
        return cls(prompt + choice, [(len(prompt), len(prompt) + len(choice))])

    @property
    def labels(self) -> Ids:
        labels = [-100] * len(self.ids)
        for start, end in self.spans:
            labels[start:end] = self.ids[start:end]
        return labels


class _Segment(NamedTuple):
    sequence: Masked
    passage: Passage
    response: Span
    """The last response in the sequence, as a span of the passage's text."""

    @property
    def weighed(self) -> Masked:
        """A span that is listed again counts again in the loss, and costs no other position."""
        (ids, spans), is_last = self.sequence, self.response == self.passage.responses[-1]
        return Masked(ids, spans + spans[-1:] * (self.passage.weight - 1) * is_last)


class Encoded(NamedTuple):
    """One tokenized row. `choices` has the ids that follow the prompt under each label."""

    sequences: list[Masked]
    prompt_length: int
    """The number of tokens before the last response in the last sequence."""
    choices: list[Ids]
    was_cut: bool
    rejected: Sequence[Masked] = ()
    """For a preference pair, the sequences with its other answer."""
    by_step: Sequence[Masked] = ()
    """If each step has a verdict, sequences with a span for each. The choices may follow any."""
    alternatives: int = 0
    """How many of the first `sequences` end in another step than the solution's own."""

    @property
    def prompts(self) -> list[Ids]:
        """What the choices follow."""
        of_steps = [ids[:start] for ids, spans in self.by_step for start, _ in spans]
        return of_steps or [self.sequences[-1].ids[: self.prompt_length]]


EncodedRow = tuple[Row | SetAside, Encoded | Unusable]


class Encoder:
    def __init__(self, settings: TokenizeSettings, tokenizer_folder: Path) -> None:
        self._settings = settings
        self._profile = Profile.read(tokenizer_folder)
        self.tokenizer = load_tokenizer(tokenizer_folder)
        self._encode = ParagraphTokenizer(self.tokenizer).encode
        limits = (settings.max_length, self._profile.max_length)
        self.limit = min(filter(None, limits), default=None)
        # SentencePiece puts a space before a text's first word, which a response is not.
        self._newline, word, both = self._encode(["\n", "a", "\na"])
        self._adds_space = both != self._newline + word

    def encode(self, rows: Sequence[Rendered], labels: Sequence[int]) -> list[Encoded | Unusable]:
        passages = (each for row in rows for part in _parts_of(row) for each in part)
        turns = [(each.text, span) for each in passages for span in each.responses]
        prompts = iter(self._encode([text[:start] for text, (start, _) in turns]))
        answers = self._continuations(
            [text[start:end] for text, (start, end) in turns]
            + [choice for row in rows for choice in row.choices]
        )
        results: list[Encoded | Unusable] = []
        for row, label in zip(rows, labels, strict=True):
            own, rejected, whole, alternatives = (
                [
                    it
                    for each in part
                    for it in self._segments(each, prompts, answers, row.templated)
                ]
                for part in _parts_of(row)
            )
            choices = [answers[each] for each in row.choices]
            try:
                if row.steps:
                    results.append(self._by_step(own, whole or own, alternatives, choices))
                    continue
                encoded = self._mask(own, choices, row, label)
                other = rejected and self._mask(rejected, [], row, label)
                results.append(_paired(encoded, other) if other else encoded)
            except Unusable as reason:
                results.append(reason)
        return results

    def encode_rows(self, rows: Sequence[Row | SetAside]) -> list[EncodedRow]:
        """Encode the template step's rows. One that it set aside gives an `Unusable`."""
        usable = [row for row in rows if isinstance(row, Row)]
        rendered = [Rendered.model_validate_json(row.body) for row in usable]
        encoded = iter(self.encode(rendered, [row.label for row in usable]))
        results = [next(encoded) if isinstance(row, Row) else Unusable(row.reason) for row in rows]
        return list(zip(rows, results, strict=True))

    def choosing(self, query: EncodedQuery, texts: Sequence[str]) -> EncodedQuery | None:
        """A query whose choices are these texts, with what they share as part of its prompt. None
        if they do not fit the model's context."""
        choices = list(self._continuations(list(texts)).values())
        shared, context = len(commonprefix(choices)), self._profile.max_length
        if context and len(query.prompt) + max(map(len, choices)) > context:
            return None
        prompt = query.prompt + choices[0][:shared]
        return query._replace(prompt=prompt, choices=[each[shared:] for each in choices])

    def _continuations(self, texts: list[str]) -> dict[str, Ids]:
        """The ids of each distinct text where it follows other text."""
        texts = list(dict.fromkeys(texts))
        if not self._adds_space:
            return dict(zip(texts, self._encode(texts), strict=True))
        skip = len(self._newline)
        return {
            text: ids[skip:] if ids[:skip] == self._newline else self._encode([text])[0]
            for text, ids in zip(texts, self._encode(["\n" + text for text in texts]), strict=True)
        }

    def _segments(
        self, passage: Passage, prompts: Iterable[Ids], answers: dict[str, Ids], templated: bool
    ) -> list[_Segment]:
        """Split a passage into sequences: a new one starts if a prompt does not extend the last."""
        first = [] if templated else list(self._profile.first_ids)
        segments: list[_Segment] = []
        for (start, end), prompt in zip(passage.responses, prompts, strict=False):
            if prompt[: len(first)] != first:
                prompt = first + prompt
            before = segments[-1].sequence.ids if segments else None
            continues = before and prompt[: len(before)] == before
            earlier = segments.pop().sequence.spans if continues else []
            text = passage.text[start:end]
            ids = prompt + (answers[text] if start else self._opening(text, first))
            sequence = Masked(ids, [*earlier, (len(prompt), len(ids))])
            segments.append(_Segment(sequence, passage, (start, end)))
        return segments

    def _opening(self, text: str, first: Ids) -> Ids:
        """The ids of a text that starts a sequence, without the leading ids (`first`, a BOS)."""
        [ids] = self._encode([text])
        return ids[len(first) :] if ids[: len(first)] == first else ids

    def _without_excluded(self, sequence: Masked, passage: Passage, response: Span) -> Masked:
        """Take the loss off tokens that end in excluded text. (One may start with a space.)"""
        if not passage.excluded:
            return sequence
        start, end = response
        ends = self._token_ends(passage.text[:start])
        lead = "\n" * self._adds_space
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
        """Each token's end in `text`, without any white space that an added token swallows."""
        offsets = self.tokenizer.encode(text, add_special_tokens=False).offsets
        return [start + len(text[start:end].rstrip() or text[start:end]) for start, end in offsets]

    def _by_step(
        self,
        own: list[_Segment],
        whole: list[_Segment],
        alternatives: list[_Segment],
        choices: list[Ids],
    ) -> Encoded:
        if choices[0] == choices[1]:
            raise Unusable("the two verdicts have the same tokens")
        longest = max(len(each.sequence.ids) for each in (*own, *whole, *alternatives))
        if self.limit and longest > self.limit:
            raise OverLong(
                f"the row is too long: {longest:,} tokens, and the limit is {self.limit:,}"
            )
        return Encoded(
            sequences=[each.weighed for each in (*alternatives, *own)],
            prompt_length=own[-1].sequence.spans[-1][0],
            choices=choices,
            was_cut=False,
            by_step=[each.sequence for each in whole],
            alternatives=len(alternatives),
        )

    def _mask(
        self, segments: list[_Segment], choices: list[Ids], row: Rendered, label: int
    ) -> Encoded:
        sequences = [segment.sequence for segment in segments]
        ids, spans = sequences[-1]
        prompt_length = spans[-1][0]
        is_plain_text = segments[-1].response[0] == 0
        if not (prompt_length or is_plain_text):
            raise Unusable("the prompt has no tokens")
        if self._settings.train_on == "all" or is_plain_text:
            sequences[-1] = Masked(ids, [(0, len(ids))])
        sequences = [
            self._without_excluded(sequence, segment.passage, segment.response)
            for sequence, segment in zip(sequences, segments, strict=True)
        ]
        if self._settings.train_on == "choice" and (choices or not self._settings.is_mix):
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
        if choices or label != NO_LABEL:
            raise OverLong(f"cutting the row would cut its verdict: {size}")
        cut = [_cut(sequence, self.limit) for sequence in sequences]
        if not (kept := [sequence for sequence in cut if sequence.spans]):
            raise OverLong(f"cutting the row would leave no trained token: {size}")
        return Encoded(kept, prompt_length, choices, was_cut=True)


def _parts_of(row: Rendered) -> list[list[Passage]]:
    steps = [row.steps.whole, row.steps.alternatives] if row.steps else [[], []]
    return [row.passages, row.rejected, *steps]


def _paired(chosen: Encoded, rejected: Encoded) -> Encoded:
    was_cut = chosen.was_cut or rejected.was_cut
    if chosen.sequences != rejected.sequences:
        return chosen._replace(rejected=rejected.sequences, was_cut=was_cut)
    if was_cut:
        raise OverLong("cutting the pair would leave its two answers the same")
    raise Unusable("the chosen and the rejected answer have the same tokens")


def _cut(sequence: Masked, limit: int) -> Masked:
    spans = [(start, min(end, limit)) for start, end in sequence.spans if start < limit]
    return Masked(sequence.ids[:limit], spans)


class ParagraphTokenizer:
    """Tokenizes each distinct paragraph of a batch once, with the ids that whole texts would get.

    Rows repeat a system prompt, an instruction and a question, and each prompt of a conversation
    repeats the one before. A tokenizer first splits a text into words, and no token spans two. So
    a text may be cut wherever that split would cut it, which the tokenizer itself is asked.
    """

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
