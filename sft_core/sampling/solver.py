"""`Solver`: one generator under one source's settings, and the bank that holds its samples.

A bank is named for the model's weights, the sampling settings and its `Origin`, and a sample in it
for the text of its prompt and its number. The devices and the precision are in neither, as samples
are dear, and a move to other hardware does not make them wrong.
"""

import json
import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property
from pathlib import Path

import pyarrow as pa
from pydantic import JsonValue

from sft_core import legacy
from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import BadInput, Unusable
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import SampleSettings
from sft_core.data.example import Message
from sft_core.data.problem_format import ProblemPrompt
from sft_core.data.problems import PROBLEMS, QUESTIONS, read_problem_table, read_questions
from sft_core.data.reasoning import Markup
from sft_core.data.tables import TableWriter
from sft_core.inference.chat import ChatClient, served_model
from sft_core.inference.endpoint import generate_by_server
from sft_core.inference.interface import Prompt, Sampling
from sft_core.inference.jobs import GenerationJob, Goal, generate, merged
from sft_core.inference.keys import check_keys, generators_variable
from sft_core.inference.replicas import Replicas
from sft_core.inference.requests import ServerSettings
from sft_core.model.spec import ModelSpec
from sft_core.sampling.rows import AnswerFinder, Attempted
from sft_core.store import Do, Home, Part, Stats, Work
from sft_core.store.models import Model
from sft_core.store.samples import BANK, Origin, Sample, SampleBank, opened_bank, prompt_key
from sft_core.text.chat_template import markup_of
from sft_core.text.profile import Profile
from sft_core.text.turns import PromptWriter, end_ids

log = logging.getLogger(__name__)

SAMPLES = "samples"
"""In a work's output: a folder with the samples, and with how their model marks its reasoning."""

SAMPLE_TABLE = "samples.parquet"
"""In that folder: each question's samples in turn, and the same number for each."""

_MARKUP = "markup.json"
_SOURCES = ("sampling/solver.py", "data/reasoning.py", "data/problem_format.py", "text/*.py")
_SCHEMA = pa.schema(zip(Sample._fields, ("int64", "int32", "string", "int32", "bool"), strict=True))


class Generator(Frozen):
    """A model that writes solutions, such as one of `sample.models`."""

    name: str
    """What reports call it, and the rows' `generator` column."""
    model: Model | None
    """None for one that is only a name at a chat API."""
    served_as: str | None = None
    """Its name at `sample.endpoint`. A champion has none, and is asked for as a folder."""


class SampleKey(Frozen):
    """Which of a bank's samples a work lists, besides its questions and its tokenizer."""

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
    """Of a recipe's `sample`, the generator gets only the `Sampling`, which is in the name of the
    bank as a whole."""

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
        self._home, self.generator, self.section, self._settings = home, who, section, settings
        self._recipe = who.model.scoring_recipe(recipe) if who.model else recipe
        self.prefill, self.is_chat = settings.prefill, settings.api == "chat"
        check_keys(recipe)  # Also for a judge, which only ever grades what a solver has listed.
        self._server = ServerSettings(
            section=section,
            serve=settings.serve,
            endpoint=settings.endpoint,
            api=settings.api,
            key_env=generators_variable(settings),
            model_name=who.served_as,
        )
        self._sampling = Sampling(
            max_tokens=settings.max_tokens,
            temperature=settings.temperature,
            top_p=settings.top_p,
            top_k=settings.top_k or None,
            stop=settings.stop,
            seed=settings.seed,
            prefill=settings.prefill or None,
        )
        self._released: legacy.ReleasedSamples | None = None
        bank = self._bank_key(command)
        self._file = home.samples(bank) / BANK
        self._key = SampleKey(
            bank=bank,
            samples=settings.samples,
            system=settings.system,
            instruction=settings.instruction,
            template_options=self._recipe.model.template_options,
        )

    def _bank_key(self, command: str | None) -> str:
        who, settings = self.generator, self._settings
        sampling = self._sampling.model_dump(exclude_none=True)
        if not who.model:
            assert settings.endpoint and who.served_as
            return digest_of([served_model(settings.endpoint, who.served_as), sampling])
        # Of a Hub model at an endpoint only the name is known, and not the revision.
        weights = {name: part.digest or who.served_as for name, part in who.model.parts.items()}
        origin = Origin(
            end_tokens=tuple(sorted(end_ids(who.model.tokenizer.path))),
            is_endpoint=bool(settings.endpoint),
            command=command,
        )
        name = [weights, self._recipe.model.quantize, sampling]
        if self.is_chat:  # Its prompts are turns, which the server puts into this template.
            return digest_of([*name, origin.key, who.model.tokenizer.digest])
        self._released = legacy.ReleasedSamples(self._home, who.model, origin, digest_of(name))
        return self._released.bank_for(digest_of([*name, origin.key]))

    @cached_property
    def markup(self) -> Markup:
        """A chat API's reasoning is stored between think tags."""
        return Markup() if self.is_chat else generator_markup(self.section, self.generator)

    @cached_property
    def prompts(self) -> "Prompts":
        model = None if self.is_chat else self.generator.model
        return Prompts(self._key, model.tokenizer.path if model else None, self)

    def work(self, replicas: Replicas, questions: Part, do: Do) -> Work:
        """Makes the samples that the bank lacks, and writes out those of these questions."""
        inputs, model = {"questions": questions}, self.generator.model
        inputs |= {"tokenizer": model.tokenizer} if model and not self.is_chat else {}
        how = {"solver": self, "replicas": replicas, "do": do}
        # A new version lists the bank's samples again, and makes none of them twice.
        version = source_version(_SOURCES, ())
        return Work(
            "sample",
            version,
            _sample,
            self._key,
            inputs,
            how,
            replicas.close,
            bank=self._key.bank,
            is_inference=True,
        )

    def stored(self, questions: Path) -> Iterator[list[Sample]]:
        """For each question, those of its samples that the bank has. It makes none."""
        return self.stored_for(read_questions(questions))

    def stored_for(self, questions: Iterable[ProblemPrompt]) -> Iterator[list[Sample]]:
        with opened_bank(self._file if self._file.exists() else None) as bank:
            for question in questions:
                yield self.first(bank, self.prompts.key(question), self._key.samples)

    @contextmanager
    def opened(self, replicas: Replicas) -> Iterator[SampleBank]:
        """The bank, to ourselves. Or two runs with problems in common would both sample those."""
        with ExitStack() as held:
            if not held.enter_context(self._home.lock_if_free(self._key.bank)):
                replicas.close()
                what = f"another run to finish sampling from {self.generator.name}"
                held.enter_context(self._home.lock(self._key.bank, what))
            bank = held.enter_context(opened_bank(self._file))
            bank.check()
            if self._released:
                self._released.keep(self._key.bank)
            yield bank

    def released_solutions(self) -> Iterable[tuple[str, list[Sample]]]:
        return self._released.solutions(self._settings, self._recipe) if self._released else ()

    def first(self, bank: SampleBank, prompt: int, count: int) -> list[Sample]:
        return [each._replace(text=self.prefill + each.text) for each in bank.first(prompt, count)]

    def generate(
        self, prompts: Iterable[Prompt], goal: Goal, work: Path, replicas: Replicas, do: Do
    ) -> None:
        server = self._server.but(markup=self.markup)
        if not (model := self.generator.model):
            client = ChatClient.at(server, self._sampling)
            with opened_bank(self._file) as bank:
                wanted = (it.but(numbers=bank.missing(it.key, it.numbers)) for it in prompts)
                client.complete_all(wanted, bank, goal)
            client.log_usage()
            return
        spec = ModelSpec.of(self._home, self._recipe, model)
        job = GenerationJob(
            model=spec, work=work, sampling=self._sampling, bank=self._file, goal=goal
        )
        if not (server.serve or server.endpoint):
            generate(replicas, job, prompts)
            return
        whole = spec.but(weights=merged(replicas, model, spec, do).path, adapter=None)
        replicas.close()  # The server may need the devices.
        generate_by_server(job.but(model=whole), server, prompts)


def _sample(
    settings: SampleKey,
    output: Path,
    questions: Path,
    solver: Solver,
    replicas: Replicas,
    do: Do,
    tokenizer: Path | None = None,
) -> BankStats:
    """`solver` fills the bank that the settings name."""
    prompts, numbers = Prompts(settings, tokenizer, solver), tuple(range(settings.samples))
    keys = list(map(prompts.key, read_questions(questions)))
    with solver.opened(replicas) as bank:
        for question, samples in solver.released_solutions():
            key = prompts.key(ProblemPrompt(question))
            bank.add(each._replace(prompt=key) for each in samples)
        gaps = [len(bank.missing(key, numbers)) for key in keys]
        name, total, missing = solver.generator.name, len(keys) * len(numbers), sum(gaps)
        log.info(f"{name}: {total - missing:,} of {total:,} samples are already stored")
        if missing:
            goal = Goal(what=f"Sampling from {name}", samples=missing, offset=-len(bank))
            wanted = (
                prompts.prompt(question).but(key=key, numbers=numbers)
                for question, key, gap in zip(read_questions(questions), keys, gaps, strict=True)
                if gap
            )
            solver.generate(wanted, goal, output.parent, replicas, do)
            goal.meter().report(missing)
        (output / SAMPLES).mkdir()
        (output / SAMPLES / _MARKUP).write_text(solver.markup.model_dump_json())
        with TableWriter(output / SAMPLES / SAMPLE_TABLE, _SCHEMA) as table:
            for key in keys:
                for sample in solver.first(bank, key, settings.samples):
                    table.add(sample)
    assert table.count == total
    return BankStats(samples=total, sampled=missing)


class Prompts:
    """How questions are put to a generator: as ids, or without a tokenizer as turns."""

    def __init__(self, settings: SampleKey, tokenizer: Path | None, solver: Solver) -> None:
        self._settings, self._solver = settings, solver
        self.writer = PromptWriter(tokenizer, settings.template_options) if tokenizer else None

    def prompt(self, question: ProblemPrompt) -> Prompt:
        """Without its key."""
        if self.writer:
            return Prompt(key=0, ids=self.writer.ids(self._text(question)))
        return Prompt(key=0, messages=self._messages(question))

    def key(self, question: ProblemPrompt) -> int:
        return prompt_key(self._text(question))

    def _messages(self, question: ProblemPrompt) -> list[Message]:
        return question.messages(self._settings.system, self._settings.instruction)

    def _text(self, question: ProblemPrompt) -> str:
        messages, solver = self._messages(question), self._solver
        if not self.writer:
            return json.dumps([(each["role"], each["content"]) for each in messages])
        try:
            return self.writer.text(messages) + solver.prefill
        except Unusable as reason:
            raise BadInput(f"{solver.section}: {solver.generator.name}: {reason}") from None


def stored_samples(problems: Path, solvers: Sequence[Solver]) -> Iterator[Attempted]:
    """Each problem in that folder, with what the banks have for it. No sample is made."""
    names = [solver.generator.name for solver in solvers]
    stored = (solver.stored(problems / QUESTIONS) for solver in solvers)
    for problem, *samples in zip(read_problem_table(problems / PROBLEMS), *stored, strict=True):
        yield problem, dict(zip(names, samples, strict=True))


def finder_for(solvers: Sequence[Solver]) -> AnswerFinder:
    return AnswerFinder({solver.generator.name: solver.markup for solver in solvers})


def generator_markup(section: str, generator: Generator) -> Markup:
    model = generator.model
    assert model
    try:
        return markup_of(Profile.read(model.tokenizer.path), model.recipe.model.template_options)
    except Unusable as reason:
        raise BadInput(f"{section}: {generator.name}: {reason}") from None


def read_markup(folder: Path) -> Markup:
    return Markup.model_validate_json((folder / _MARKUP).read_bytes())
