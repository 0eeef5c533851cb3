"""`data.critiques`: teachers write critiques of a critic's training rows, and the labels pick those
to learn from. A teacher gets the critic's own prompt, which has nothing of the label in it.

Only rows that would be trained on are asked about. A held-out row needs no critique.
"""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple, cast

from sft_core.base.digests import source_version
from sft_core.base.errors import BadInput, Unusable
from sft_core.base.frozen import Frozen
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import CRITIQUES
from sft_core.data.balance import BalanceSettings, balance_work, rows_to_critique
from sft_core.data.file_rows import body_of
from sft_core.data.problem_format import ProblemPrompt
from sft_core.data.problems import QUESTION_SCHEMA, QUESTIONS
from sft_core.data.reasoning import Markup
from sft_core.data.source import RowTable
from sft_core.data.tables import Row, TableWriter, read_blocks, read_rows, rows_with, tuples_in
from sft_core.data.verdicts import parse_critique
from sft_core.objectives import objective_for_example
from sft_core.reports.sections import (
    Examples,
    Paragraph,
    Section,
    Table,
    Titled,
    Verbatim,
    named_texts,
)
from sft_core.sampling.solver import SAMPLE_TABLE, read_markup
from sft_core.store import Output, Part, Stats, Work
from sft_core.store.samples import Sample

SOLUTIONS, CRITIQUED = "solutions.parquet", "critiqued.parquet"
"""The rows that teachers are asked about, and a copy of one for each critique that is kept."""
_EXAMPLES = "examples.json"
_SOURCES = (
    "sampling/critiques.py", "sampling/solver.py", "objectives/critic.py", "data/**/*.py",
)  # fmt: skip

Outcome = Literal["kept", "other_verdict", "other_step", "no_step", "no_verdict", "bare", "cut_off"]
_OUTCOMES: dict[Outcome, tuple[str, str]] = {
    "kept": ("are kept", ""),
    "other_verdict": ("contradict the label", "Try a stronger teacher, or check the labels."),
    "other_step": ("blame another step", "Try a stronger teacher, or check data.first_step."),
    "no_step": ("name no wrong step", f"Insist on that in {CRITIQUES}.instruction."),
    "no_verdict": ("end in no verdict", f"Insist on one in {CRITIQUES}.instruction."),
    "bare": ("are a verdict and nothing else", f"Ask for reasons in {CRITIQUES}.instruction."),
    "cut_off": ("are cut off", f"Raise {CRITIQUES}.max_tokens."),
}
"""What a sentence says of each, and what to do if it is common."""
_NOTABLE = 0.5
_SHOWN_OF_EACH, _AT_EACH_END = 2, 600


class ChoiceSettings(Frozen):
    balance: BalanceSettings
    prompt_template: str
    most: int | None


class ChoiceStats(Stats):
    solutions: int


class KeepingSettings(Frozen):
    teachers: tuple[str, ...]
    samples: int
    per_solution: int | None


class CritiqueStats(Stats):
    by_teacher: dict[str, Counter[Outcome]]
    asked: list[int]
    """How many wrong solutions, and how many right ones."""
    taught: list[int]
    """Those of them that have got a critique."""

    @property
    def outcomes(self) -> Counter[Outcome]:
        return sum(self.by_teacher.values(), Counter())

    def in_words(self) -> str:
        counts = self.outcomes
        said = (f"{counts[name]:,} {it}" for name, (it, _) in _OUTCOMES.items() if counts[name])
        return (
            f"Of {counts.total():,} critiques of {sum(self.asked):,} solutions, {', '.join(said)}"
        )

    def advice(self) -> str:
        """On the commonest reason for which a critique is not kept."""
        reasons = (name for name, _ in self.outcomes.most_common() if name != "kept")
        return _OUTCOMES[next(reasons, "kept")][1]


class Checked(NamedTuple):
    outcome: Outcome
    row: Row
    """With the critique, if that is kept."""


def choice_work(recipe: Recipe, table: RowTable, overlap: Part | None) -> Work:
    """Its output has the `SOLUTIONS` to ask about, and their prompts as `QUESTIONS`."""
    assert recipe.data.critiques
    balancing = balance_work(recipe, table, overlap)
    settings = ChoiceSettings(
        balance=cast(BalanceSettings, balancing.settings),
        prompt_template=recipe.data.prompt_template,
        most=recipe.data.critiques.max_problems,
    )
    version = source_version(_SOURCES, ("pyarrow", "pandas", "jinja2"))
    return Work("to-critique", version, _choose, settings, balancing.inputs, balancing.how)


def critiques_work(recipe: Recipe, solutions: Part, samples: Mapping[str, Part]) -> Work:
    """`samples` has each teacher's, by its name. Its output has the `CRITIQUED` rows."""
    own = recipe.data.critiques
    assert own
    settings = KeepingSettings(
        teachers=tuple(samples), samples=own.samples, per_solution=own.per_problem
    )
    inputs = {"solutions": solutions} | {f"samples_{n}": p for n, p in enumerate(samples.values())}
    return Work("critiques", source_version(_SOURCES, ("pyarrow",)), _keep, settings, inputs)


def prompt_for(row: Row, prompt_template: str) -> ProblemPrompt:
    critic = objective_for_example("critic", example := row.example)
    asked, _ = critic.render(example, prompt_template, ()).messages
    return ProblemPrompt(asked["content"])


def checked(row: Row, sample: Sample, markup: Markup) -> Checked:
    """A verdict may be right by luck, so the first wrong step has to agree too, if it is known."""
    critique, example = parse_critique(sample.text, markup), row.example
    has_step = row.first_error >= 0 and len(example.steps) > 1
    faults: dict[Outcome, bool] = {
        "cut_off": sample.cut_off,
        "no_verdict": critique.label is None,
        "other_verdict": critique.label != row.label,
        "bare": not critique.text,
        "no_step": has_step and critique.first_error is None,
        "other_step": has_step and critique.first_error != row.first_error,
    }
    for outcome in filter(faults.get, faults):
        return Checked(outcome, row)
    example = example.but(critique=critique.text)
    return Checked("kept", row._replace(body=body_of(example)).with_keys_of(example))


def check_taught(critiques: Output) -> None:
    """Raise if a critic would have only one verdict to learn."""
    stats = CritiqueStats.of(critiques)
    for kind, asked, taught in zip(("wrong", "right"), stats.asked, stats.taught, strict=True):
        if asked and not taught:
            raise BadInput(
                f"{CRITIQUES}: no critique of a {kind} solution is kept. {stats.in_words()}. "
                f"{stats.advice()} The samples are stored, and {critiques.folder / _EXAMPLES} has "
                "some to read."
            )


def warnings_about(stats: CritiqueStats) -> Iterator[str]:
    for kind, asked, taught in zip(("wrong", "right"), stats.asked, stats.taught, strict=True):
        if taught < _NOTABLE * asked:
            yield f"Only {taught:,} of {asked:,} {kind} solutions get a critique. {stats.advice()}"


def critiques_report(critiques: Output) -> Titled:
    stats = CritiqueStats.of(critiques)
    rows = [
        (words, *(f"{own[name]:,}" for own in stats.by_teacher.values()))
        for name, (words, _) in _OUTCOMES.items()
    ]
    covered = zip(("Wrong", "Right"), stats.asked, stats.taught, strict=True)
    sections: list[Section] = [
        Paragraph(f"{stats.in_words()}."),
        *map(Paragraph, warnings_about(stats)),
        Table("Critiques by teacher", ("That", *map(Verbatim, stats.by_teacher)), rows),
        Table(
            "Solutions",
            ("Label", "Asked about", "With a critique"),
            [(name, f"{asked:,}", f"{taught:,}") for name, asked, taught in covered],
        ),
        Titled("Examples", [Examples(json.loads((critiques.folder / _EXAMPLES).read_bytes()))]),
    ]
    return Titled(Verbatim(CRITIQUES), sections)


def _choose(
    settings: ChoiceSettings,
    output: Path,
    rows: Path,
    files: Sequence[str],
    overlap: Path | None = None,
) -> ChoiceStats:
    keys = rows_to_critique(settings.balance, rows, files, overlap).sort_values("id")
    turns = keys.groupby("label").cumcount().sort_values(kind="stable")  # Of each label in turn.
    wanted = set(keys.id[turns.index[: settings.most]].tolist())
    with (
        TableWriter(output / SOLUTIONS) as solutions,
        TableWriter(output / QUESTIONS, QUESTION_SCHEMA) as questions,
    ):
        for row in rows_with(rows / "train.parquet", list(wanted)):
            if row.id in wanted:
                wanted.remove(row.id)
                with suppress(Unusable):  # The template fails on it, so it stays without one.
                    questions.add(prompt_for(row, settings.prompt_template))
                    solutions.add(row)
    return ChoiceStats(solutions=solutions.count)


def _keep(
    settings: KeepingSettings, output: Path, solutions: Path, **samples: Path
) -> CritiqueStats:
    teachers = {
        name: (_samples_in(folder), read_markup(folder))
        for name, folder in zip(settings.teachers, samples.values(), strict=True)
    }
    counts, asked, taught = {name: Counter[Outcome]() for name in teachers}, [0, 0], [0, 0]
    examples: list[tuple[str, str]] = []
    with TableWriter(output / CRITIQUED) as writer:
        for row in read_rows(solutions):
            kept: dict[int, tuple[int, Row]] = {}
            for name, (stream, markup) in teachers.items():
                for sample in islice(stream, settings.samples):
                    outcome, critiqued = checked(row, sample, markup)
                    counts[name][outcome] += 1
                    if outcome == "kept":
                        kept.setdefault(critiqued.critique, (sample.number, critiqued))
                    if counts[name][outcome] <= _SHOWN_OF_EACH:
                        examples.append(_example(row, name, outcome, sample))
            # The teachers take turns, and more samples leave the earlier choice as it is.
            for _, each in sorted(kept.values(), key=lambda it: it[0])[: settings.per_solution]:
                writer.add(each)
            asked[row.label] += 1
            taught[row.label] += bool(kept)
    (output / _EXAMPLES).write_text(json.dumps(sorted(examples), indent=1))
    return CritiqueStats(by_teacher=counts, asked=asked, taught=taught)


def _samples_in(folder: Path) -> Iterator[Sample]:
    blocks = (block for _, block in read_blocks(folder / SAMPLE_TABLE))
    return (Sample(*each) for block in blocks for each in tuples_in(block))


def _example(row: Row, teacher: str, outcome: Outcome, sample: Sample) -> tuple[str, str]:
    label = f"wrong at step {row.first_error + 1}" if row.first_error >= 0 else None
    parts = {name: row.example.fields[name] for name in ("question", "solution")}
    parts |= {"label": label or ("wrong", "right")[row.label], "critique": sample.text}
    text = named_texts(parts.items(), _AT_EACH_END)
    return f"Of those by {teacher} that {_OUTCOMES[outcome][0]}", text
