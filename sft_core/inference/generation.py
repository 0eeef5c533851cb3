"""Generating text with one model, on all of this host's devices. Needs no torch.

Each sample goes into a `SampleBank` as soon as it ends, and one that is there is never made again.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path

from tokenizers import Tokenizer

from sft_core.base.digests import digest_of
from sft_core.base.frozen import Frozen
from sft_core.inference.pool import EngineJob, EnginePool
from sft_core.operations.progress import Meter
from sft_core.store.samples import BANK, Sample, SampleBank, opened_bank
from sft_core.text.profile import Profile

# Prompts go to the workers in parts, so that a million of them are never in memory at once.
_PROMPTS_FOR_A_DEVICE = 2048
MAX_NEW_TOKENS = 256
"""Of a response in a prediction, unless its caller asks for another limit."""


class Prompt(Frozen):
    key: int
    """Its name in the bank, below 2**63."""
    ids: list[int]
    numbers: tuple[int, ...] = (0,)
    """Which of its samples to make."""


class Sampling(Frozen):
    max_tokens: int
    temperature: float = 0
    top_p: float = 1
    top_k: int | None = None
    stop: tuple[str, ...] = ()
    seed: int | None = None
    prefill: str | None = None
    """Text at the end of each prompt, which the samples continue."""

    def seed_of(self, prompt: Prompt, number: int) -> int:
        """Each sample has its own, so it does not depend on the others in its batch."""
        return int(digest_of([self.seed or 0, prompt.key, number]), 16) % 2**31

    def room_after(self, prompt: Prompt, profile: Profile) -> int:
        """The most tokens that a sample of this prompt may have."""
        if profile.max_length is None:
            return self.max_tokens
        return min(self.max_tokens, profile.max_length - len(prompt.ids))

    def text_of(self, tokens: list[int], prompt: Prompt, tokenizer: Tokenizer) -> str:
        """What was written after the prompt, with its special tokens."""
        # A SentencePiece tokenizer drops the space before a text's first word.
        before = prompt.ids[-4:] if self.prefill else []
        decode = partial(tokenizer.decode, skip_special_tokens=False)
        return decode(before + tokens)[len(decode(before)) :]

    def before_stop(self, text: str) -> str:
        ends = [at for stop in self.stop if (at := text.find(stop)) >= 0]
        return text[: min(ends, default=None)]


class Goal(Frozen):
    """What progress messages measure against."""

    what: str
    samples: int
    offset: int = 0
    """Added to the size of the bank, it gives how many of those samples are done."""

    def meter(self) -> Meter:
        return Meter(self.what, self.samples)


class GenerationJob(EngineJob):
    sampling: Sampling
    bank: Path | None = None
    """By default, a file in the work folder."""
    goal: Goal = Goal(what="Generating", samples=0)
    prompts: tuple[Prompt, ...] = ()
    """`generate` fills this in."""

    @property
    def bank_file(self) -> Path:
        return self.bank or self.work / BANK


def generate(engines: EnginePool, job: GenerationJob, prompts: Iterable[Prompt]) -> None:
    """Add the samples that the job's bank lacks."""
    with opened_bank(job.bank_file) as bank:
        wanted = unfinished(job, bank, prompts)
        while part := tuple(islice(wanted, _PROMPTS_FOR_A_DEVICE * job.model.runtime.processes)):
            engines.run(job.but(prompts=part), max_replicas=len(part))


def complete(engines: EnginePool, job: GenerationJob, prompts: Sequence[list[int]]) -> list[Sample]:
    """One sample for each list of ids."""
    job = job.but(goal=job.goal.but(samples=len(prompts)))
    generate(engines, job, (Prompt(key=key, ids=ids) for key, ids in enumerate(prompts)))
    with opened_bank(job.bank_file) as bank:
        return [bank.first(key, 1)[0] for key in range(len(prompts))]


def unfinished(job: GenerationJob, bank: SampleBank, prompts: Iterable[Prompt]) -> Iterator[Prompt]:
    """The prompts with the samples that are yet to be made. If a prompt fills the model's whole
    context, its samples are stored at once, as cut off."""
    profile = Profile.read(job.model.tokenizer)
    for prompt in prompts:
        if not (numbers := bank.missing(prompt.key, prompt.numbers)):
            continue
        if job.sampling.room_after(prompt, profile) > 0:
            yield prompt.but(numbers=numbers)
        else:
            bank.add(Sample(prompt.key, number, "", 0, cut_off=True) for number in numbers)
