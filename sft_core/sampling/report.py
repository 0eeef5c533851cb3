"""What a run says about its samples: tables, warnings, and the refusal to train on none."""

import json
import math
from collections.abc import Iterator, Mapping

from sft_core.base.errors import BadInput
from sft_core.config.settings import DataSettings
from sft_core.grading.grader import OUTCOMES, Outcome
from sft_core.reports.sections import CodeBlock, Paragraph, Section, Styled, Table, Titled, Verbatim
from sft_core.sampling.grading import EXAMPLES, UNUSED
from sft_core.sampling.stats import GradeStats
from sft_core.store import Output

_SHORTCUT_AUROC = 0.7
_MOST_UNUSABLE = 0.25
_REMEDIES: dict[Outcome, str] = {
    "cut_off": "were cut off. Raise {key}.max_tokens, or set {key}.stop",
    "no_answer": "give no final answer. Ask for one in {key}.instruction",
    "ungradable": "could not be compared with the reference. Check the form of the answers",
}


def outcomes_in_words(stats: GradeStats) -> str:
    counts = ", ".join(f"{stats.count(each):,} {_title(each).lower()}" for each in OUTCOMES)
    return f"{stats.samples:,} samples for {stats.problems:,} problems: {counts}"


def check_trainable(data: DataSettings, source: str, graded: Output) -> None:
    key, keep, stats = data.sample_key(source), data.sampling[source].keep, GradeStats.of(graded)
    if keep == "all" and len(data.sources) > 1 and stats.right + stats.wrong:
        return  # Another source may have the other label.
    if not stats.right:
        lack, advice = "no solution is right", "Try a stronger generator, or easier problems."
    elif keep != "right" and not stats.wrong:
        lack, advice = "no solution is wrong", "Try a weaker generator, or harder problems."
    elif keep == "mixed" and not stats.mixed_problems:
        lack = "no problem has both a right and a wrong solution"
        advice = f"Raise {key}.samples or {key}.temperature, or set {key}.keep to all."
    else:
        return
    raise BadInput(
        f"{key}: there is nothing to train on, as {lack} ({outcomes_in_words(stats)}). "
        f"{' '.join(_unusable(key, stats)) or advice} The samples are kept, and those that gave "
        f"no row are in {graded.folder / UNUSED}"
    )


def warnings_about(key: str, stats: GradeStats) -> Iterator[str]:
    """`key` is where the source's `sample` is in the recipe."""
    yield from _unusable(key, stats)
    if not (found := stats.shortcuts).rarer_label:
        return
    # By chance alone, an AUROC has a variance of at most 1 / 6n, with n of the rarer label.
    margin = max(_SHORTCUT_AUROC - 0.5, 3 / math.sqrt(6 * found.rarer_label))
    if abs(found.length - 0.5) >= margin:
        auroc, longer = max((found.length, "right"), (1 - found.length, "wrong"))
        yield (
            f"Length alone predicts the label (AUROC {auroc:.2f}): {longer} solutions are longer. "
            "A verifier may learn that instead of checking them."
        )
    if found.generator - 0.5 >= margin:
        yield (
            f"The generator alone predicts the label (AUROC {found.generator:.2f}). Balancing "
            f"within each one costs rows, so give {key}.models of a like strength."
        )


def samples_report(graded: Mapping[str, Output]) -> list[Section]:
    """`graded` has each source's output, under the key of its `sample`."""
    return [Titled(Verbatim(key), list(_of_source(key, output))) for key, output in graded.items()]


def _of_source(key: str, graded: Output) -> Iterator[Section]:
    stats = GradeStats.of(graded)
    yield Paragraph(f"{outcomes_in_words(stats)}.")
    for warning in warnings_about(key, stats):
        yield Paragraph((Styled("Warning:", bold=True), f" {warning}"))
    yield from sample_tables(stats)
    for outcome, examples in json.loads((graded.folder / EXAMPLES).read_bytes()).items():
        if examples:
            yield Titled(f"Examples: {_title(outcome).lower()}", list(map(_example, examples)))
    yield Paragraph(("Every sample is in ", Verbatim(graded.folder), "."))


def sample_tables(stats: GradeStats, source: str | None = None) -> Iterator[Table]:
    """The titles name the `source`, if one is given."""
    of = f": {source}" if source else ""
    rows = [
        (Verbatim(name), *(f"{counts[each]:,}" for each in OUTCOMES))
        for name, counts in stats.by_generator.items()
    ]
    yield Table(f"Samples by generator{of}", ("Generator", *map(_title, OUTCOMES)), rows)

    problems = max(stats.problems, 1)
    rows = [
        (Verbatim(name), f"{count:,}", f"{count / problems:.0%}")
        for name, count in stats.pass_rates.items()
    ]
    yield Table(f"Pass rates{of}", ("Of a problem's samples", "Problems", "Share"), rows)

    rows = [
        (Verbatim(outcome), *(f"{each:,.0f}" for each in (it.p10, it.median, it.p90, it.mean)))
        for outcome, it in stats.tokens.items()
    ]
    header = ("Outcome", "10%", "Median", "90%", "Mean")
    yield Table(f"Lengths of solutions, in tokens{of}", header, rows)


def _example(parts: Mapping[str, str | None]) -> CodeBlock:
    lines = (f"{name}: {text}" for name, text in parts.items() if text is not None)
    return CodeBlock("\n".join(lines))


def _unusable(key: str, stats: GradeStats) -> Iterator[str]:
    for outcome, remedy in _REMEDIES.items():
        if (share := stats.count(outcome) / max(stats.samples, 1)) > _MOST_UNUSABLE:
            yield f"{share:.0%} of the samples {remedy.format(key=key)}."


def _title(outcome: str) -> str:
    return outcome.replace("_", " ").capitalize()
