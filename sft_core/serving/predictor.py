"""The model's own process: from queries to predictions, by the code that validation uses."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, groupby

import numpy as np

from sft_core.base.errors import BadInput, Failure, Unusable
from sft_core.data.example import Example
from sft_core.inference.engine import Engine
from sft_core.inference.interface import Prompt, Sampling, Sequences, continuations
from sft_core.memory.budget import GPU
from sft_core.metrics.classification import probabilities
from sft_core.objectives.ready_made import TrainedPrompt
from sft_core.serving.queries import Answers, Load, Prediction, Query, bisect_failures, rejected
from sft_core.store.samples import Sample
from sft_core.text.encoding import Encoded, Encoder, OverLong, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import Rendered, Renderer, TemplateSettings, verdicts_of

# Text is counted in pieces of this many characters, until it is surely too long.
_PIECE = 1 << 14
_SHORT_ROW = 1024


class Predictor:
    def __init__(self, engine: Engine, load: Load) -> None:
        """The engine has loaded the model."""
        spec, recipe, self._form, self._engine = load.spec, load.recipe, load.form, engine
        profile, self._data = Profile.read(spec.tokenizer), recipe.data
        self._renderer = Renderer(TemplateSettings.of(recipe), profile, recipe.model.template_name)
        self._encoder = Encoder(TokenizeSettings.of(recipe.data), spec.tokenizer)
        self._prompt = TrainedPrompt(
            load.form, recipe.data, self._renderer, self._encoder.tokenizer, load.held_out
        )
        if load.form.labelled:
            # A broken model must fail now, and not row by row.
            engine.losses([continuations(engine.probe_ids(), [[0]])], in_float32=True)
            if load.reserves_memory:
                self._reserve_memory(load.max_length)

    def answer(self, batch: Sequence[Query]) -> Answers:
        return bisect_failures(self._answer, batch, Failure)

    def _reserve_memory(self, max_length: int | None) -> None:
        """Run the longest row, and a full batch. Torch keeps the GPU memory that they took, so an
        RL trainer that grows later cannot take it."""
        longest = max_length or GPU.enough_tokens
        longest = min(longest, self._encoder.limit or longest)
        short = min(longest, _SHORT_ROW)
        text = self._encoder.tokenizer.encode(self._data.prompt_template).ids

        def row(first: int, length: int) -> Sequences:
            ids = np.resize(np.array(text, np.int32), length - 1)
            ids[0] = first  # So that no two share a prefix.
            return continuations(ids, [[0], [1]])

        try:
            self._engine.losses([row(0, longest)], in_float32=True)
            full = [row(first, short) for first in range(GPU.enough_tokens // _SHORT_ROW)]
            self._engine.losses(full, in_float32=True)
        except Failure as failure:
            raise Failure(
                f"The model cannot score a row of {longest:,} tokens here. Free memory on its "
                f"device, or load it with a lower data.max_length. {failure}"
            ) from None

    def _answer(self, batch: Sequence[Query]) -> Answers:
        examples = [query.example for query in batch]
        found, rows = {}, {}
        for index, result in self._encoded(batch, examples):
            if isinstance(result, Unusable):
                found[index] = rejected(result)
            elif (length := len(result.sequences[-1].ids)) > (batch[index].max_length or length):
                limit = f"data.max_length is {batch[index].max_length:,}"
                found[index] = rejected(
                    OverLong(f"the row is too long: {length:,} tokens, and {limit}")
                )
            else:
                rows[index] = result
        prompts = {at: row.sequences[-1].ids[: row.prompt_length] for at, row in rows.items()}
        if rows:
            self._engine.check_vocabulary(np.array(list(map(max, prompts.values()))))
        if not self._form.labelled:
            found |= self._responses(batch, prompts)
            return Answers([found[index] for index in range(len(batch))])

        asked = [continuations(prompts[at], row.choices) for at, row in rows.items()]
        losses = self._engine.losses(asked, in_float32=True)
        for index, of_choices in zip(rows, losses.by_row, strict=True):
            words = examples[index].choices or self._verdicts
            found[index] = _verdict(-of_choices, words)
        return Answers(
            [found[index] for index in range(len(batch))],
            tokens=sum(map(len, prompts.values())),
            positions=losses.positions,
        )

    @property
    def _verdicts(self) -> Sequence[str]:
        return self._form.verdicts or verdicts_of(self._data.responses)

    def _encoded(
        self, batch: Sequence[Query], examples: list[Example]
    ) -> Iterator[tuple[int, Encoded | Unusable]]:
        rendered: dict[int, Rendered] = {}
        for index, example in enumerate(examples):
            try:
                row = self._renderer.render(self._prompt.around(example))
                self._check_size(row.passages[-1].text, batch[index].max_length)
                rendered[index] = row
            except (Unusable, BadInput) as reason:
                yield index, reason if isinstance(reason, Unusable) else Unusable(str(reason))
        labels = [examples[index].label or 0 for index in rendered]
        yield from zip(rendered, self._encoder.encode(list(rendered.values()), labels), strict=True)

    def _check_size(self, text: str, max_length: int | None) -> None:
        """Refuse a text of over twice the limit, without tokenizing the rest of it."""
        limit = min(filter(None, (max_length, self._encoder.limit)), default=math.inf)
        if len(text) <= max(_PIECE, 2 * limit):
            return
        pieces = (text[start : start + _PIECE] for start in range(0, len(text), _PIECE))
        counts = accumulate(len(self._encoder.tokenizer.encode(piece)) for piece in pieces)
        if any(count > 2 * limit for count in counts):
            size = f"{len(text):,} characters, and the limit is {limit:,} tokens"
            raise OverLong(f"the row is too long: {size}")

    def _responses(
        self, batch: Sequence[Query], prompts: dict[int, list[int]]
    ) -> dict[int, Prediction]:
        def limit_of(index: int) -> int:
            return batch[index].max_new_tokens

        samples: list[Sample] = []
        for limit, indexes in groupby(sorted(prompts, key=limit_of), limit_of):
            asked = [Prompt(key=index, ids=prompts[index]) for index in indexes]
            self._engine.generate(asked, Sampling(max_tokens=limit), samples.extend)
        return {
            each.prompt: {"response": each.text, "tokens": each.tokens, "cut_off": each.cut_off}
            for each in samples
        }


def _verdict(log_likelihoods: np.ndarray, words: Sequence[str]) -> Prediction:
    chances, label = probabilities(log_likelihoods).tolist(), int(log_likelihoods.argmax())
    names = [word.strip() for word in words]
    prediction = {
        "verdict": names[label],
        "label": label,
        "probability": chances[label],
        "probabilities": dict(zip(names, chances, strict=True)),
    }
    if len(names) != 2:
        return prediction | {"log_odds": None}
    odds = float(log_likelihoods[1] - log_likelihoods[0])
    return prediction | {"log_odds": odds, "score": chances[1]}
