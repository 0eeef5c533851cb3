"""`Solver`: one generator under one source's settings, and the bank that holds its samples.

A bank is named for the model's weights, the sampling settings and its `Origin`, and a sample in it
for the text of its prompt and its number. The devices and the precision are in neither, as samples
are dear, and a move to other hardware does not make them wrong.
"""

import logging
from collections.abc import Iterator
from contextlib import ExitStack
from functools import cached_property, partial
from pathlib import Path

import pyarrow as pa
import xxhash
from pydantic import JsonValue

from sft_core import legacy
from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import BadInput, Unusable
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import SampleSettings
from sft_core.data.problems import read_questions
from sft_core.data.reasoning import Markup
from sft_core.data.tables import TableWriter, read_blocks
from sft_core.inference.completions import ServerSettings
from sft_core.inference.endpoint import generate_by_server
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.jobs import GenerationJob, Goal, generate, merged
from sft_core.inference.replicas import Replicas
from sft_core.model.spec import ModelSpec
from sft_core.store import Do, Home, Part, Stats, Work
from sft_core.store.models import Model
from sft_core.store.samples import BANK, Origin, Sample, SampleBank, opened_bank
from sft_core.text.chat_template import markup_of
from sft_core.text.profile import Profile
from sft_core.text.turns import PromptWriter, end_ids

log = logging.getLogger(__name__)

SAMPLES = "samples"
"""In a work's output: a folder with the samples, and with how their model marks its reasoning."""

_TABLE, _MARKUP = "samples.parquet", "markup.json"
_SCHEMA = pa.schema(zip(Sample._fields, ("int64", "int32", "string", "int32", "bool"), strict=True))


class Generator(Frozen):
    """A model that writes solutions, such as one of `sample.models`."""

    name: str
    """What reports call it, and the rows' `generator` column."""
    model: Model
    served_as: str | None = None
    """Its name at `sample.endpoint`. A champion has none, and is asked for as a folder."""


class SampleKey(Frozen):
    bank: str
    samples: int
    system: str
    instruction: str
    template_options: dict[str, JsonValue]


class BankStats(Stats):
    samples: int
    """Those that were asked for."""
    sampled: int
    """Those of them that the bank lacked, and that were made."""


class Solver:
    def __init__(
        self,
        home: Home,
        recipe: Recipe,
        section: str,
        settings: SampleSettings,
        who: Generator,
        command: str | None = None,
    ) -> None:
        """`section` is where the settings are in the recipe. `command` is the server's, if its
        samples must be kept apart from those of any other."""
        self._home, self._section, self._settings, self.generator = home, section, settings, who
        self._recipe = who.model.scoring_recipe(recipe)
        self._sampling = Sampling(
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k or None,
            stop=settings.stop,
            seed=settings.seed,
            prefill=settings.prefill or None,
        )
        # Of a Hub model at an endpoint only the name is known, and not the revision.
        weights = {name: part.digest or who.served_as for name, part in who.model.parts.items()}
        sampling = self._sampling.model_dump(exclude_none=True)
        origin = Origin(
            end_tokens=tuple(sorted(end_ids(who.model.tokenizer.path))),
            is_endpoint=bool(settings.endpoint),
            command=command,
        )
        name = [weights, self._recipe.model.quantize, sampling]
        self._released = legacy.ReleasedSamples(home, who.model, origin, digest_of(name))
        self._bank_key = self._released.bank_for(digest_of([*name, origin.key]))
        self._bank_file = home.samples(self._bank_key) / BANK

    @cached_property
    def markup(self) -> Markup:
        return generator_markup(self._section, self.generator)

    @cached_property
    def writer(self) -> PromptWriter:
        return PromptWriter(
            self.generator.model.tokenizer.path, self._recipe.model.template_options
        )

    def prompt(self, question: str) -> str:
        own = self._settings
        try:
            return self.writer.text(question + own.instruction, own.system) + own.prefill
        except Unusable as reason:
            raise BadInput(f"{self._section}: {self.generator.name}: {reason}") from None

    def work(self, replicas: Replicas, questions: Part, do: Do) -> Work:
        """Makes the samples that the bank lacks, and writes out those of these questions."""
        key = SampleKey(
            bank=self._bank_key,
            samples=self._settings.samples,
            system=self._settings.system,
            instruction=self._settings.instruction,
            template_options=self._recipe.model.template_options,
        )
        inputs = {"questions": questions, "tokenizer": self.generator.model.tokenizer}
        sample = partial(self._sample, replicas, do)
        # A new version lists the bank's samples again, and makes none of them twice.
        version = source_version(("sampling/solver.py", "data/reasoning.py", "text/*.py"), ())
        return Work(
            "sample",
            version,
            sample,
            key,
            inputs,
            before_waiting=replicas.close,
            bank=key.bank,
            is_inference=True,
        )

    def stored(self, questions: Path) -> Iterator[list[Sample]]:
        """For each question, those of its samples that the bank has. It makes none."""
        with opened_bank(self._bank_file if self._bank_file.exists() else None) as bank:
            for question in read_questions(questions):
                yield self._samples_in(bank, _key_of(self.prompt(question)))

    def _samples_in(self, bank: SampleBank, key: int) -> list[Sample]:
        samples = bank.first(key, self._settings.samples)
        return [each._replace(text=self._settings.prefill + each.text) for each in samples]

    def _sample(
        self, replicas: Replicas, do: Do, _key: SampleKey, output: Path, questions: Path, **_: Path
    ) -> BankStats:
        numbers, name = tuple(range(self._settings.samples)), self.generator.name
        keys = [_key_of(self.prompt(question)) for question in read_questions(questions)]
        with self._bank_to_ourselves(replicas), opened_bank(self._bank_file) as bank:
            bank.check()
            self._released.keep(self._bank_key)
            for question, samples in self._released.solutions(self._settings, self._recipe):
                key = _key_of(self.prompt(question))
                bank.add(each._replace(prompt=key) for each in samples)
            gaps = [len(bank.missing(key, numbers)) for key in keys]
            total, missing = len(keys) * len(numbers), sum(gaps)
            log.info(f"{name}: {total - missing:,} of {total:,} samples are already stored")
            if missing:
                goal = Goal(what=f"Sampling from {name}", samples=missing, offset=-len(bank))
                prompts = (
                    Prompt(key=key, ids=self.writer.ids(self.prompt(question)), numbers=numbers)
                    for question, key, gap in zip(
                        read_questions(questions), keys, gaps, strict=True
                    )
                    if gap
                )
                self._generate(replicas, do, output.parent, goal, prompts)
                goal.meter().report(missing)
            (output / SAMPLES).mkdir()
            (output / SAMPLES / _MARKUP).write_text(self.markup.model_dump_json())
            with TableWriter(output / SAMPLES / _TABLE, _SCHEMA) as table:
                for key in keys:
                    for sample in self._samples_in(bank, key):
                        table.add(sample)
        assert table.count == total
        return BankStats(samples=total, sampled=missing)

    def _generate(
        self, replicas: Replicas, do: Do, work: Path, goal: Goal, prompts: Iterator[Prompt]
    ) -> None:
        own, model = self._settings, self.generator.model
        spec = ModelSpec.of(self._home, self._recipe, model)
        job = GenerationJob(
            model=spec, work=work, sampling=self._sampling, bank=self._bank_file, goal=goal
        )
        if not (own.serve or own.endpoint):
            generate(replicas, job, prompts)
            return
        whole = spec.but(weights=merged(replicas, model, spec, do).path, adapter=None)
        replicas.close()  # The server may need the devices.
        server = ServerSettings(
            section=self._section,
            serve=own.serve,
            endpoint=own.endpoint,
            model_name=self.generator.served_as,
            markup=self.markup,
        )
        generate_by_server(job.but(model=whole), server, prompts)

    def _bank_to_ourselves(self, replicas: Replicas) -> ExitStack:
        """Or two runs with problems in common would both sample those."""
        held = ExitStack()
        if not held.enter_context(self._home.lock_if_free(self._bank_key)):
            replicas.close()
            what = f"another run to finish sampling from {self.generator.name}"
            held.enter_context(self._home.lock(self._bank_key, what))
        return held


def generator_markup(section: str, generator: Generator) -> Markup:
    model = generator.model
    try:
        return markup_of(Profile.read(model.tokenizer.path), model.recipe.model.template_options)
    except Unusable as reason:
        raise BadInput(f"{section}: {generator.name}: {reason}") from None


def read_markup(folder: Path) -> Markup:
    return Markup.model_validate_json((folder / _MARKUP).read_bytes())


def read_samples(folder: Path) -> Iterator[Sample]:
    """Those of a work's output: each question's in turn, and the same number for each."""
    for _, block in read_blocks(folder / _TABLE):
        yield from map(Sample._make, zip(*block.to_pydict().values(), strict=True))


def _key_of(prompt: str) -> int:
    return xxhash.xxh3_64_intdigest(prompt.encode()) >> 1  # SQLite's integers are signed.
