"""How an engine generates: continuous batching. A sample leaves the batch when it ends, and new
ones take its place. Each prompt is computed once, and copied for each of its samples."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from itertools import takewhile
from random import Random
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from sft_core.base.errors import Failure
from sft_core.host.watchdog import heartbeat
from sft_core.inference.decoding import Decoding, DecodingBatch
from sft_core.inference.interface import Prompt, Sampling, Watch
from sft_core.model.out_of_memory import is_out_of_memory, too_large_alone
from sft_core.model.spec import ModelSpec
from sft_core.store.samples import Sample
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.turns import end_ids

# Sorting a whole vocabulary can take longer than the model does, and these few nearly always do.
_LIKELIEST = 512
_MOST_SAMPLES = 256
# Of the memory that the weights leave. A cache has spare columns, and is copied as it grows.
_FOR_KEYS_AND_VALUES = 0.5
# Few samples run to their greatest length, so a small batch is worth trying even if it may not fit.
_LEAST_SAMPLES = 16
# New prompts take a pass of their own, so they wait until this share of the batch is free.
_WORTH_A_PASS = 1 / 8
# Every row is as wide as the longest. Past the width at which attention starts to cost, none joins
# a batch that would then be mostly padding.
_CHEAP_WIDTH, _LEAST_FILL = 512, 1 / 3


@dataclass
class _Draft:
    """A sample that is being written."""

    prompt: Prompt
    number: int
    random: Random = field(init=False)
    tokens: list[int] = field(init=False)
    is_saved: bool = False


class Sampler:
    def __init__(
        self,
        model: Any,
        spec: ModelSpec,
        sampling: Sampling,
        save: Callable[[list[Sample]], None],
        decoding: type[Decoding] = DecodingBatch,
        watch: Watch | None = None,
    ) -> None:
        """`save` gets the samples as they end."""
        self._model, self._spec, self._sampling, self._save = model, spec, sampling, save
        self._profile, self._ends = Profile.read(spec.tokenizer), end_ids(spec.tokenizer)
        self._tokenizer = load_tokenizer(spec.tokenizer)
        self._longest_stop = max((len(stop.encode()) for stop in sampling.stop), default=0)
        self._most, self._decoding = _MOST_SAMPLES, decoding
        self._watch = watch
        self._cache = CacheRoom(model, spec)

    def sample(self, prompts: Sequence[Prompt]) -> None:
        by_length = sorted(prompts, key=lambda prompt: -len(prompt.ids))
        waiting = deque(_Draft(prompt, number) for prompt in by_length for number in prompt.numbers)
        while waiting:
            begun: list[_Draft] = []
            try:
                self._decode(waiting, begun)
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                if len(begun) == 1:
                    raise too_large_alone(error) from None
                unfinished = [draft for draft in begun if not draft.is_saved]
                # They start again from their seeds, so they come out the same.
                waiting.extendleft(reversed(unfinished))
                self._most = max(1, len(unfinished) // 2)

    def _decode(self, waiting: deque[_Draft], begun: list[_Draft]) -> None:
        """Run one batch until it is empty. `begun` gets each draft that is taken from `waiting`."""
        begun += (first := self._admit(waiting, []))
        batch, drafts = self._start(first)
        while drafts:
            if batch.can_be_joined and (newcomers := self._admit(waiting, drafts)):
                begun += newcomers
                theirs, going = self._start(newcomers)
                if going:
                    batch.join(theirs)
                    drafts += going
                del theirs
            else:
                drafts = self._advance(batch, drafts, list(range(len(drafts))))

    def _admit(self, waiting: deque[_Draft], drafts: list[_Draft]) -> list[_Draft]:
        """The next drafts to start, if it is time for any. A prompt's samples start together."""
        if not waiting:
            return []
        size = self._batch_size(max((each.prompt for each in (*drafts, waiting[0])), key=_length))
        count = min(size - len(drafts), len(waiting))
        if count < min(_WORTH_A_PASS * size, len(waiting)):
            return []
        if count < len(waiting):
            last_ones = (waiting[at] for at in reversed(range(count)))
            parted = takewhile(lambda each: each.prompt is waiting[count].prompt, last_ones)
            whole = count - len(list(parted))
            count = whole if whole or len(waiting[0].prompt.numbers) <= size else count
        lengths = [_length(each.prompt) + len(each.tokens) for each in drafts]
        if max(lengths, default=0) > _CHEAP_WIDTH:
            lengths += [_length(waiting[at].prompt) for at in range(count)]
            count *= fmean(lengths) >= _LEAST_FILL * max(lengths)
        return [waiting.popleft() for _ in range(count)]

    def _batch_size(self, longest: Prompt) -> int:
        tokens = len(longest.ids) + self._sampling.room_after(longest, self._profile)
        return min(self._cache.rows_of(tokens), self._most)

    def _start(self, drafts: list[_Draft]) -> tuple[Decoding, list[_Draft]]:
        """Compute their prompts, and give each draft its first token."""
        for draft in drafts:
            draft.random = Random(self._sampling.seed_of(draft.prompt, draft.number))
            draft.tokens = []
        prompts = {draft.prompt.key: draft.prompt.ids for draft in drafts}
        batch = self._decoding(self._model, list(prompts.values()), pad_id=self._ends[0])
        rows = [list(prompts).index(draft.prompt.key) for draft in drafts]
        return batch, self._advance(batch, drafts, rows)

    def _advance(self, batch: Decoding, drafts: list[_Draft], rows: list[int]) -> list[_Draft]:
        """Give each draft a token from its row, and save those that end. Returns the others, in
        the order of their rows from now on."""
        ended = []
        for draft, token in zip(drafts, self._pick(batch.logits(), rows, drafts), strict=True):
            draft.tokens.append(token)
            if sample := self._ended(draft):
                ended.append(sample)
                draft.is_saved = True
        if self._watch:
            ended += self._abandoned([draft for draft in drafts if not draft.is_saved], self._watch)
        if ended:
            self._save(ended)
        heartbeat()
        # The last rows fill the gaps, so that all the others stay where they are in the cache.
        going = [at for at, draft in enumerate(drafts) if not draft.is_saved]
        going = [going.pop() if drafts[at].is_saved else at for at in range(len(going))]
        if going:
            batch.append([rows[at] for at in going], [drafts[at].tokens[-1] for at in going])
        return [drafts[at] for at in going]

    def _abandoned(self, drafts: list[_Draft], watch: Watch) -> list[Sample]:
        """Show their texts, and end those that are no longer wanted."""
        named, sampling = {(it.prompt.key, it.number): it for it in drafts}, self._sampling
        texts = {
            name: sampling.settled(sampling.text_of(it.tokens, it.prompt, self._tokenizer))
            for name, it in named.items()
        }
        unwanted = watch(texts) if texts else ()
        for name in unwanted:
            named[name].is_saved = True
        return [Sample(*it, texts[it], len(named[it].tokens), cut_off=True) for it in unwanted]

    def _pick(self, logits: torch.Tensor, rows: list[int], drafts: list[_Draft]) -> list[int]:
        if logits.isnan().any():
            raise Failure("The model gives logits that are not numbers. Try a wider model.dtype.")
        if not self._sampling.temperature:
            return logits.argmax(-1)[rows].tolist()
        cumulative = sampling_probs(logits, self._sampling).cumsum(-1)[rows]
        draws = torch.tensor([[1 - each.random.random()] for each in drafts], device=logits.device)
        return torch.searchsorted(cumulative, draws * cumulative[:, -1:])[:, 0].tolist()

    def _ended(self, draft: _Draft) -> Sample | None:
        tokens, sampling = draft.tokens, self._sampling
        has_end = tokens[-1] in self._ends
        tail = self._text(tokens[-self._longest_stop - 1 :]) if sampling.stop else ""
        is_whole = has_end or any(stop in tail for stop in sampling.stop)
        if not is_whole and len(tokens) < sampling.room_after(draft.prompt, self._profile):
            return None
        text = sampling.text_of(tokens[: len(tokens) - has_end], draft.prompt, self._tokenizer)
        text = sampling.before_stop(text)
        return Sample(draft.prompt.key, draft.number, text, len(tokens), cut_off=not is_whole)

    def _text(self, ids: list[int]) -> str:
        return self._tokenizer.decode(ids, skip_special_tokens=False)


def _length(prompt: Prompt) -> int:
    return len(prompt.ids)


def sampling_probs(logits_BV: Tensor, sampling: Sampling) -> Tensor:
    """The probability of each next token, by what the recipe says and nothing else: a model's own
    defaults may hold a repetition penalty. The temperature must be above 0. They add up to less
    than 1 if `top_p` leaves tokens out."""
    logits_BV, vocabulary = logits_BV / sampling.temperature, logits_BV.shape[1]
    if sampling.top_k:
        lowest_B1 = logits_BV.topk(min(sampling.top_k, vocabulary)).values[:, -1:]
        logits_BV.masked_fill_(logits_BV < lowest_B1, float("-inf"))
    probs_BV = logits_BV.softmax(-1)
    if sampling.top_p == 1:
        return probs_BV
    likeliest = probs_BV.topk(min(_LIKELIEST, vocabulary)).values
    lowest_B1, is_flat = _last_needed(likeliest, sampling.top_p), likeliest.sum(-1) < sampling.top_p
    in_order = probs_BV[is_flat].sort(descending=True).values
    lowest_B1[is_flat] = _last_needed(in_order, sampling.top_p)
    return probs_BV.masked_fill_(probs_BV < lowest_B1, 0)


def _last_needed(descending: Tensor, total: float) -> Tensor:
    """In each row, the probability with which the sum reaches `total`."""
    before = (descending.cumsum(-1) < total).sum(-1, keepdim=True)
    return descending.gather(-1, before.clamp_(max=descending.shape[1] - 1))


class CacheRoom:
    """The room that a model's device has for keys and values."""

    def __init__(self, model: Any, spec: ModelSpec) -> None:
        config = model.config.get_text_config()
        # Gemma 4's layers differ. A model of several stacks has no number of layers.
        layers = config.per_layer_config if hasattr(config, "num_hidden_layers") else ()
        values = sum(map(_keys_of_a_token, layers)) or 1
        free = spec.runtime.device.memory - model.get_memory_footprint()
        self._tokens = int(free * _FOR_KEYS_AND_VALUES / (2 * values * spec.numerics.width))

    def rows_of(self, tokens: int) -> int:
        """How many rows of up to this length to try at once. If memory runs out, halve it."""
        return max(self._tokens // tokens, _LEAST_SAMPLES)


def _keys_of_a_token(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", 1)
    width = getattr(layer, "head_dim", None) or layer.hidden_size // heads
    return (getattr(layer, "num_key_value_heads", None) or heads) * width
