"""What a run checks and notes about its data, from the stats of its data steps."""

import logging
from collections.abc import Sequence
from contextlib import suppress

from sft_core.base.errors import BadInput, Failure
from sft_core.config.steps import STEPS
from sft_core.data.balance import check_sides
from sft_core.data.overlap import LISTING, overlaps_with
from sft_core.data.row_stats import REJECTED, UNLABELLED, RowStats, TokenizeStats, check_rejected
from sft_core.data.source import Mix, Source
from sft_core.data.summary import changes_since, summary_in, summary_of
from sft_core.data.tables import SPLITS, TRAINING
from sft_core.pipeline.step import RunContext
from sft_core.store import Home, Output
from sft_core.store.champions import read_champions
from sft_core.store.runs import DataSummary, read_run

log = logging.getLogger(__name__)


def check_rejections(run: RunContext, output: Output) -> list[Output]:
    """Returns the outputs of the data steps so far, which end with this one."""
    warn_of_rejections(output)
    names = STEPS[: STEPS.index(output.manifest.key.step) + 1]
    outputs = [run.latest[name] for name in names if name in run.latest]
    outputs = [each for each in outputs if RowStats.are_in(each)]
    check_rejected(outputs, run.recipe.data.max_rejected)
    return outputs


def warn_of_rejections(output: Output) -> None:
    if RowStats.are_in(output) and (rejected := RowStats.of(output).rejected):
        step = output.manifest.key.step
        log.warning("%s set aside %d rows: %s", step, rejected, output.folder / REJECTED)


def check_tokenized(output: Output, by_step: bool = False) -> None:
    """Fail or warn if rows were too long. It reads the step's stats, so works on a cache hit."""
    stats = TokenizeStats.of(output)
    too_long, kept = stats.too_long, stats.train + stats.holdout
    if too_long:
        message = f"{too_long:,} of {too_long + kept:,} rows are over {stats.limit:,} tokens"
        if too_long > kept:
            raise BadInput(f"{message}. Raise data.max_length, if the model allows longer rows.")
        log.warning("%s, and are left out (data.max_length)", message)
    if stats.cut:
        log.warning("%s rows are cut to %s tokens", f"{stats.cut:,}", stats.limit)
    check_sides({side: stats.labels(side) for side in SPLITS}, by_step)


def summarize(
    run: RunContext, source: Source | Mix, overlap: Output | None, outputs: Sequence[Output]
) -> DataSummary:
    """`outputs` are those of the data steps, in order."""
    summary = summary_of(run.recipe.data, source, outputs)
    if overlap:
        training_rows = run.latest["template"].folder / TRAINING
        summary = summary.but(overlap=tuple(overlaps_with(overlap, training_rows)))
    if then := _champions_data(run.home, run.resolved.track):
        summary = summary.but(changes=changes_since(then, summary))
    return summary


def check_sources(summary: DataSummary, overlap: Output | None) -> None:
    for source in summary.sources:
        if source.weight and not (source.train or source.holdout):
            raise BadInput(
                f"data.sources.{source.name} ends up with no rows: each is too long for "
                "data.max_length, or is set aside. `sft preview` shows why."
            )
        if source.weight and not source.train:
            log.warning("data.sources.%s has only held-out rows, and none to train on", source.name)
        if len(summary.sources) > 1 and len(source.labels) == 1 and UNLABELLED not in source.labels:
            log.warning(
                "Every row of data.sources.%s has the label %s", source.name, *source.labels
            )
    for each in summary.overlap:
        if each.in_training and overlap:
            log.warning(
                f"{each.in_training:,} of the {each.questions:,} questions of {each.name} are in "
                f"{each.training_rows:,} training rows, as data.decontaminate is off. "
                f"They are listed in {overlap.folder / LISTING}"
            )
        elif each.in_data and overlap:
            log.warning(
                f"{each.in_data:,} of the {each.questions:,} questions of {each.name} are in the "
                f"data too, and are not trained on. They are listed in {overlap.folder / LISTING}"
            )


def _champions_data(home: Home, track: str) -> DataSummary | None:
    with suppress(Failure, OSError, ValueError):  # A damaged file costs only the comparison here.
        if champion := read_champions(home, track).current:
            return summary_in(read_run(home, champion.run))
    return None
