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
_LEAST_AGREEMENT = 0.8
_REMEDIES: dict[Outcome, str] = {
    "cut_off": "were cut off. Raise {key}.max_tokens, or set {key}.stop",
    "no_answer": "give no final answer. Ask for one in {key}.instruction",
    "ungradable": "could not be compared with the reference. Check the form of the answers",
}
_OF_OTHER_GRADERS: dict[Outcome, str] = {
    "no_answer": "are empty, refusals or all reasoning, or have no code. Read the examples",
    "ungradable": "got no grade from {key}.grader. The examples say why",
}


def outcomes_in_words(stats: GradeStats) -> str:
    counts = ", ".join(
        f"{stats.count(each):,} {_title(stats, each).lower()}" for each in _shown(stats)
    )
    pairs = "" if stats.pairs is None else f". They make {stats.pairs:,} pairs"
    return f"{stats.samples:,} samples for {stats.problems:,} problems: {counts}{pairs}"


def agreement_in_words(stats: GradeStats) -> Iterator[str]:
    for name, found in stats.agreement.items():
        yield (
            f"The judge agrees with the data's {name} on {found.share:.1%} of {found.solutions:,} "
            f"solutions. It accepts {found.accepts_wrong:,} that those call wrong, and rejects "
            f"{found.rejects_right:,} that they call right."
        )


def check_trainable(data: DataSettings, source: str, graded: Output) -> None:
    key, keep, stats = data.sample_key(source), data.sampling[source].keep, GradeStats.of(graded)
    if keep == "all" and len(data.sources) > 1 and stats.right + stats.wrong:
        return  # Another source may have the other label.
    if not stats.right and stats.grader == "none":
        lack, advice = "no sample is usable", ""
    elif not stats.right:
        lack, advice = "no solution is right", "Try a stronger generator, or easier problems."
    elif keep != "right" and not stats.wrong:
        lack, advice = "no solution is wrong", "Try a weaker generator, or harder problems."
    elif keep in ("mixed", "pairs") and not stats.mixed_problems:
        lack = "no problem has both a right and a wrong solution"
        to_all = f", or set {key}.keep to all" * (keep == "mixed")
        advice = f"Raise {key}.samples or {key}.temperature{to_all}."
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
    for name in (name for name, it in stats.agreement.items() if it.share < _LEAST_AGREEMENT):
        yield f"The judge often contradicts the data's {name}. Check {key}.judge.prompt."
    if not (found := stats.shortcuts).rarer_label:
        return
    # By chance alone, an AUROC has a variance of at most 1 / 6n, with n of the rarer label.
    margin = max(_SHORTCUT_AUROC - 0.5, 3 / math.sqrt(6 * found.rarer_label))
    if abs(found.length - 0.5) >= margin:
        auroc, longer = max((found.length, "right"), (1 - found.length, "wrong"))
        yield (
            f"Length alone predicts the label (AUROC {auroc:.2f}): {longer} solutions are longer. "
            f"{'A verifier' if stats.pairs is None else 'A model'} may learn that instead of "
            f"{'checking' if stats.pairs is None else 'solving'} them."
        )
    if found.generator - 0.5 >= margin and stats.pairs is None:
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
            title = f"Examples: {_title(stats, outcome).lower()}"
            yield Titled(title, list(map(_example, examples)))
    yield Paragraph(("Every sample is in ", Verbatim(graded.folder), "."))


def sample_tables(stats: GradeStats, source: str | None = None) -> Iterator[Table]:
    """The titles name the `source`, if one is given."""
    of = f": {source}" if source else ""
    rows = [
        (Verbatim(name), *(f"{counts[each]:,}" for each in _shown(stats)))
        for name, counts in stats.by_generator.items()
    ]
    header = ("Generator", *(_title(stats, each) for each in _shown(stats)))
    yield Table(f"Samples by generator{of}", header, rows)

    rows = [
        (
            name,
            f"{it.solutions:,}",
            f"{it.share:.1%}",
            f"{it.accepts_wrong:,}",
            f"{it.rejects_right:,}",
        )
        for name, it in stats.agreement.items()
    ]
    if rows:
        header = ("With the", "Solutions", "Agrees", "Accepts wrong", "Rejects right")
        yield Table(f"The judge's agreement{of}", header, rows)

    problems = max(stats.problems, 1)
    rows = [
        (Verbatim(name), f"{count:,}", f"{count / problems:.0%}")
        for name, count in stats.pass_rates.items()
    ]
    if stats.grader != "none":
        yield Table(f"Pass rates{of}", ("Of a problem's samples", "Problems", "Share"), rows)

    rows = [
        (
            _title(stats, outcome).lower(),
            *(f"{each:,.0f}" for each in (it.p10, it.median, it.p90, it.mean)),
        )
        for outcome, it in stats.tokens.items()
    ]
    header = ("Outcome", "10%", "Median", "90%", "Mean")
    yield Table(f"Lengths of solutions, in tokens{of}", header, rows)


def _example(parts: Mapping[str, str | None]) -> CodeBlock:
    lines = (f"{name}: {text}" for name, text in parts.items() if text is not None)
    return CodeBlock("\n".join(lines))


def _unusable(key: str, stats: GradeStats) -> Iterator[str]:
    remedies = _REMEDIES | ({} if stats.grader == "answer" else _OF_OTHER_GRADERS)
    for outcome, remedy in remedies.items():
        if (share := stats.count(outcome) / max(stats.samples, 1)) > _MOST_UNUSABLE:
            yield f"{share:.0%} of the samples {remedy.format(key=key)}."


def _shown(stats: GradeStats) -> tuple[Outcome, ...]:
    return ("right", "cut_off", "no_answer") if stats.grader == "none" else OUTCOMES


def _title(stats: GradeStats, outcome: str) -> str:
    """With no grader, nothing says that a sample is right."""
    is_kept = (stats.grader, outcome) == ("none", "right")
    return "Kept" if is_kept else outcome.replace("_", " ").capitalize()
