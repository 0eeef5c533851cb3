"""`Predictor`: from queries to predictions, in a replica's process."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from itertools import accumulate

import numpy as np

from sft_core.base.errors import BadInput, Failure, Unusable
from sft_core.data.example import Example
from sft_core.host.child import ask_parent
from sft_core.inference.engine import Engine
from sft_core.inference.interface import (
    MAX_NEW_TOKENS,
    Prompt,
    SampleName,
    Sampling,
    Sequences,
    continuations,
)
from sft_core.memory.budget import GPU
from sft_core.objectives import objective_for
from sft_core.objectives.base import EncodedQuery, Generated, Prediction
from sft_core.objectives.ready_made import PromptSamples
from sft_core.serving.queries import Answers, PredictorSpec, Query, bisect_failures, rejected
from sft_core.store.samples import Sample
from sft_core.text.encoding import Encoded, Encoder, TokenizeSettings
from sft_core.text.profile import Profile
from sft_core.text.rendering import OverLong, Rendered, Renderer, TemplateSettings

# Text is counted in pieces of this many characters, until it is surely too long.
_PIECE = 1 << 14
_SHORT_ROW = 1024


class Predictor:
    """It renders and encodes queries as training did, and has the objective answer them. For that,
    it is the objective's `Inference`."""

    def __init__(self, engine: Engine, load: PredictorSpec) -> None:
        """The engine has loaded the model."""
        spec, recipe, self._load, self._engine = load.spec, load.recipe, load, engine
        profile, self._objective = Profile.read(spec.tokenizer), objective_for(recipe, load.form)
        self._renderer = Renderer(TemplateSettings.of(recipe), profile, recipe.model.template_name)
        self._encoder = Encoder(TokenizeSettings.of(recipe.data), spec.tokenizer)
        samples = PromptSamples(list(map(self._decode, load.held_out)), self._prompt_of)
        self._in_own_prompt = self._objective.prompter(load.form, recipe.data, samples)
        self._tokens = self._positions = 0
        self._objective.warm_up(self)

    def answer(self, batch: Sequence[Query]) -> Answers:
        return bisect_failures(self._answer, batch, Failure)

    def log_likelihoods(self, queries: Sequence[EncodedQuery]) -> list[np.ndarray]:
        asked = [
            [
                it
                for prompt in (*each.earlier, each.prompt)
                for it in continuations(prompt, each.choices)
            ]
            for each in queries
        ]
        losses = self._engine.losses(asked, in_float32=True)
        self._tokens += sum(len(each.prompt) for each in queries)
        self._positions += losses.positions
        return [-of_choices for of_choices in losses.by_row]

    def generate(
        self, queries: Sequence[EncodedQuery], count: int = 1, temperature: float = 0
    ) -> list[Generated]:
        asked = [_as_asked(each, count, temperature) for each in queries]
        written: dict[tuple[Sampling, int, int], Generated] = {}
        for sampling in dict.fromkeys(sampling for sampling, _ in asked):
            prompts: dict[int, Prompt] = {}
            streams: dict[SampleName, list[int | None]] = defaultdict(list)
            for query, (own, prompt) in zip(queries, asked, strict=True):
                if own == sampling:
                    numbers = {*prompt.numbers, *prompts.get(prompt.key, prompt).numbers}
                    prompts[prompt.key] = prompt.but(numbers=tuple(sorted(numbers)))
                    streams[prompt.key, prompt.numbers[0]].append(query.stream)
            samples: list[Sample] = []
            is_heard = any(it is not None for each in streams.values() for it in each)
            watch = partial(_passed_on, streams) if is_heard else None
            self._engine.generate(list(prompts.values()), sampling, samples.extend, watch)
            for it in samples:
                written[sampling, it.prompt, it.number] = Generated(it.text, it.tokens, it.cut_off)
        return [written[own, it.key, number] for own, it in asked for number in it.numbers]

    def choosing(self, query: EncodedQuery, texts: Sequence[str]) -> EncodedQuery | None:
        return self._encoder.choosing(query, texts)

    def prepare_to_score(self) -> None:
        # A broken model must fail now, and not row by row.
        self._engine.losses([continuations(self._engine.probe_ids(), [[0]])], in_float32=True)
        if self._load.reserves_memory:
            self._reserve_memory()

    def _reserve_memory(self) -> None:
        """Run the longest row, and a full batch. Torch keeps the GPU memory that they took, so an
        RL trainer that grows later cannot take it."""
        longest = self._load.max_length or GPU.enough_tokens
        longest = min(longest, self._encoder.limit or longest)
        short = min(longest, _SHORT_ROW)
        text = self._encoder.tokenizer.encode(self._load.recipe.data.prompt_template).ids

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
        found: dict[int, Prediction] = {}
        queries: dict[int, EncodedQuery] = {}
        for at, row in self._encoded(batch, examples):
            if isinstance(row, Unusable):
                found[at] = rejected(row)
            elif (length := len(row.sequences[-1].ids)) > (batch[at].max_length or length):
                size = f"{length:,} tokens, and data.max_length is {batch[at].max_length:,}"
                found[at] = rejected(OverLong(f"the row is too long: {size}"))
            else:
                # The reader gave the row a stand-in for its answer, which is cut off here.
                *earlier, prompt = row.prompts
                limit, options, stream = (
                    batch[at].max_new_tokens,
                    batch[at].options,
                    batch[at].stream,
                )
                queries[at] = EncodedQuery(
                    examples[at], prompt, row.choices, limit, earlier, options, stream
                )
        self._tokens = self._positions = 0
        if asked := list(queries.values()):
            self._engine.check_vocabulary(np.array([max(each.prompt) for each in asked]))
            answers = self._objective.answer(self, asked, self._load.form, self._load.recipe)
            found |= zip(queries, map(self._calibrated, answers), strict=True)
        for at in (at for at, query in queries.items() if query.options):
            found[at] |= {"prompt_tokens": len(queries[at].prompt)}
        return Answers([found[at] for at in range(len(batch))], self._tokens, self._positions)

    def _calibrated(self, prediction: Prediction) -> Prediction:
        calibration, odds = self._load.calibration, prediction.get("log_odds")
        if not calibration or odds is None:
            return prediction
        if prediction.get("cut_off"):  # Even if most such solutions have been right.
            return prediction | {"calibrated": 0.0, "accept": False}
        return prediction | calibration.fields_for(odds)

    def _encoded(
        self, batch: Sequence[Query], examples: list[Example]
    ) -> Iterator[tuple[int, Encoded | Unusable]]:
        rendered: dict[int, Rendered] = {}
        for index, example in enumerate(examples):
            try:
                example = self._in_own_prompt(example)
                self._check_size("".join(example.steps), batch[index].max_length)
                row = self._renderer.render(example)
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

    def _prompt_of(self, example: Example) -> str:
        [passage] = self._renderer.render(example).passages
        text = passage.text[: passage.responses[-1][0]]
        return self._decode(self._encoder.tokenizer.encode(text, add_special_tokens=False).ids)

    def _decode(self, ids: list[int]) -> str:
        return self._encoder.tokenizer.decode(ids, skip_special_tokens=False)


def _as_asked(query: EncodedQuery, count: int, temperature: float) -> tuple[Sampling, Prompt]:
    """A caller's seed is the number of its sample, so callers with other seeds share a batch."""
    sampling = Sampling(max_tokens=query.max_new_tokens or MAX_NEW_TOKENS, temperature=temperature)
    if not (own := query.options):
        return sampling, Prompt.of(query.prompt, count)
    temperature = round(own.temperature, 4)  # Divided by less, logits would overflow.
    sampling = sampling.but(temperature=temperature, top_p=own.top_p, stop=own.stop)
    return sampling, Prompt.of(query.prompt).but(numbers=(own.seed if temperature else 0,))


def _passed_on(
    streams: Mapping[SampleName, list[int | None]], texts: dict[SampleName, str]
) -> set[SampleName]:
    """Send each text to those who listen to it. Returns the samples whose callers have all left."""
    heard = {it: text for name, text in texts.items() for it in streams[name] if it is not None}
    gone = ask_parent(heard) or set()
    return {name for name in texts if streams[name] and gone.issuperset(streams[name])}
