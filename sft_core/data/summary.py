"""The stats of the data steps by source, and how they have moved since the champion's data."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from sft_core.base.digests import digest_of
from sft_core.config.settings import DataSettings
from sft_core.data.pinning import revision_of
from sft_core.data.row_stats import UNLABELLED, EpochStats, RowStats, TokenizeStats
from sft_core.data.source import Mix, Source
from sft_core.store import Output
from sft_core.store.runs import DataSummary, RunRecord, SourceSummary


def summary_of(data: DataSettings, mix: Source | Mix, outputs: Sequence[Output]) -> DataSummary:
    """`outputs` are those of the data steps, from download to tokenize."""
    steps, tokenized = list(map(RowStats.of, outputs)), TokenizeStats.of(outputs[-1])
    sources = []
    for index, source in enumerate(mix.members):
        own = [step.by_source.get(str(index), {}) for step in steps]
        counts = [Counter({status: sum(by.values()) for status, by in it.items()}) for it in own]
        epoch = tokenized.epoch.get(str(index), EpochStats())
        summary = SourceSummary(
            name=source.name,
            version=digest_of(list(map(revision_of, source.pins))),
            weight=data.sources[source.name].weight if data.sources else 1,
            rows=counts[0]["rows"] + counts[0]["rejected"],
            labels=own[0].get("rows", {}),
            set_aside=sum(each["rejected"] + each["too_long"] for each in counts),
            train=counts[-1]["train"],
            holdout=counts[-1]["holdout"],
            seen=epoch.seen,
            tokens=epoch.tokens,
            trained_tokens=epoch.trained_tokens,
        )
        sources.append(summary)
    rows = sum(each.seen + each.holdout for each in sources) + tokenized.selection
    return DataSummary(sources=tuple(sources), mean_tokens=tokenized.tokens / max(rows, 1))


def summary_in(run: RunRecord) -> DataSummary | None:
    """The summary that a run stored. For one that stored none, what its steps' stats tell."""
    if run.data:
        return run.data
    steps = {step.name: step.figures for step in run.steps}
    read = RowStats.model_validate(steps.get("download", {}))
    tokenized = TokenizeStats.model_validate(steps.get("tokenize", {}))
    if not (read.rows and tokenized.train):
        return None
    source = SourceSummary(
        name="data", rows=read.rows + read.rejected, labels=read.by_label["rows"]
    )
    mean_tokens = tokenized.tokens / (tokenized.train + tokenized.holdout)
    return DataSummary(sources=(source,), mean_tokens=mean_tokens)


def changes_since(then: DataSummary, now: DataSummary) -> tuple[str, ...]:
    before, after = ({each.name: each for each in data.sources} for data in (then, now))
    sentences = [each for name in after | before for each in _of_source(name, before, after)]
    old, new = _label_shares(then), _label_shares(now)
    labels = sorted(old | new, key=int)
    for label in labels[1:] if labels == ["0", "1"] else labels:
        shares = (f"{each.get(label, 0):.1%}" for each in (old, new))
        sentences += _moved(f"The share of label {label}", shares, "of the labelled rows")
    lengths = (f"{each.mean_tokens:,.1f}" for each in (then, now))
    sentences += _moved("The mean length", lengths, "tokens")
    return tuple(sentences) or ("No source gained or lost rows.",)


def _of_source(
    name: str, before: Mapping[str, SourceSummary], after: Mapping[str, SourceSummary]
) -> Iterator[str]:
    called = "The data" if name == "data" else f"The source {name}"
    if name not in before:
        yield f"{called} is new, with {_rows(after[name].rows)}."
        return
    if name not in after:
        yield f"{called} is gone, with its {_rows(before[name].rows)}."
        return
    old, new = before[name], after[name]
    if gain := new.rows - old.rows:
        verb = "gained" if gain > 0 else "lost"
        yield f"{called} {verb} {_rows(abs(gain))} ({old.rows:,} → {new.rows:,})."
    elif old.version not in (None, new.version):
        yield f"{called} has as many rows as before, but its files have changed."
    if old.weight != new.weight:
        yield f"{called} has the weight {new.weight:g}, and had {old.weight:g}."


def _label_shares(data: DataSummary) -> dict[str, float]:
    counts = sum((Counter(source.labels) for source in data.sources), Counter[str]())
    del counts[UNLABELLED]
    return {label: count / counts.total() for label, count in counts.items()}


def _moved(what: str, figures: Iterator[str], unit: str) -> list[str]:
    old, new = figures
    return [f"{what} went from {old} to {new} {unit}."] if old != new else []


def _rows(count: int) -> str:
    return f"{count:,} {'row' if count == 1 else 'rows'}"
