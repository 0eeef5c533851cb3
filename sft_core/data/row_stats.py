"""What becomes of the rows in each data step: their counts, and a list of those set aside."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self, TypeVar

import pyarrow as pa
from pydantic import Field

from sft_core.base.errors import BadInput
from sft_core.data.pinning import Side
from sft_core.data.source import under
from sft_core.data.tables import NO_LABEL, Row, SetAside
from sft_core.store import Output, Stats

REJECTED = "rejected.jsonl"
UNLABELLED = "none"
"""What the rows without a label are counted under."""

_SHOWN = 5

ByLabel = dict[str, int]


def _status(words: str) -> Any:
    return Field(default=0, title=words)


class RowStats(Stats):
    """How many rows ended in each *status*, which is what a step has done with a row."""

    rows: int = _status("read")
    train: int = _status("to training")
    holdout: int = _status("to validation")
    selection: int = _status("set aside for train.keep_best")
    gate: int = _status("kept for the gate")
    filtered: int = _status("left out by data.where")
    rejected: int = _status("set aside")
    conflict: int = _status("with two labels")
    leak: int = _status("in a group of the validation split")
    crossing: int = _status("of a question that is on the other side of the split")
    repeats: int = _status("repeats")
    contaminated: int = _status("left out by data.decontaminate")
    unmixed: int = _status("of a problem whose solutions are all right or all wrong")
    over_per_problem: int = _status("past per_problem")
    critiqued: int = _status("trained on through a teacher's critiques")
    uncritiqued: int = _status("without a critique")
    weighted_out: int = _status("left out by their weight")
    undersampled: int = _status("undersampled")
    over_max_rows: int = _status("past max_rows")
    junk: int = _status("added by data.junk")
    too_long: int = _status("too long")

    by_label: dict[str, ByLabel] = {}
    """The rows of each status that has any."""
    by_source: dict[str, dict[str, ByLabel]] = {}
    """The same, under each source's index in the mix."""
    rejected_by_file: dict[str, int] = {}
    """The rows that count towards `data.max_rejected`, under their file's index."""
    reasons: dict[str, int] = {}
    """The commonest reasons for which rows were set aside."""

    @staticmethod
    def are_in(output: Output) -> bool:
        """Whether a `RowCounter` has counted this output's rows. A tokenizer, for one, has none."""
        return "rejected_by_file" in output.figures

    def labels(self, status: str) -> set[int]:
        keys = self.by_label.get(status, {})
        return {NO_LABEL if key == UNLABELLED else int(key) for key in keys}


STATUSES = {name: field.title for name, field in RowStats.model_fields.items() if field.title}
"""Each status, and how reports say it."""


class FileStats(Stats):
    name: str
    rows: int
    """Those that pass `data.where`, whether or not they can be used."""
    side: Side | None = None
    section: str | None = None
    """That of its `Source`."""


class DownloadStats(RowStats):
    files: tuple[FileStats, ...] = ()

    @property
    def file_names(self) -> tuple[str, ...]:
        return tuple(file.name for file in self.files)


class ProblemStats(DownloadStats):
    problems: int = 0
    """Those that are kept."""


class BalanceStats(RowStats):
    holdout_groups: int = 0
    prior: float | None = None
    """The share of label 1 among the held-out rows that have a label, before undersampling."""

    def with_rows(self, status: str, label: int, by_member: Counter[int]) -> Self:
        """With a status that no row had so far."""
        by_source = {member: dict(own) for member, own in self.by_source.items()}
        for member, rows in by_member.items():
            by_source[str(member)][status] = {str(label): rows}
        by_label = self.by_label | {status: {str(label): by_member.total()}}
        return self.but(**{status: by_member.total()}, by_label=by_label, by_source=by_source)


class EpochStats(Stats):
    """One source's part of an epoch, with each repeat."""

    seen: int = 0
    tokens: int = 0
    trained_tokens: int = 0


class TokenizeStats(RowStats):
    limit: int | None = None
    """The most tokens that a row may have."""
    cut: int = 0
    tokens: int = 0
    """Of all sides. A training row counts as often as an epoch sees it."""
    trained_tokens: int = 0
    lengths: dict[str, int] = {}
    """A histogram, in which each sequence counts once."""
    epoch: dict[str, EpochStats] = {}
    """Under each source's index in the mix."""


class Rejection(NamedTuple):
    """A line of `REJECTED`."""

    file: str
    row: int
    reason: str
    line: int | None
    source: int
    """The file's index."""

    @classmethod
    def parse(cls, line: bytes) -> "Rejection":
        return cls(**json.loads(line))


_StepStats = TypeVar("_StepStats", bound=RowStats)


class RowCounter(ExitStack):
    """Counts a step's rows by status, and writes its list of those that are set aside."""

    def __init__(self, output: Path, files: Sequence[str]) -> None:
        super().__init__()
        self._files = files
        self._rejected = self.enter_context((output / REJECTED).open("wb"))
        self._counts: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._faults: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()

    def count(self, status: str, row: Row | SetAside) -> None:
        self._counts[status][row.member, row.label] += 1

    def count_many(self, status: str, member: int, label: int, rows: int) -> None:
        if rows:
            self._counts[status][member, label] += rows

    def count_block(self, status: str, block: pa.Table) -> None:
        if len(block):
            members, labels = block["member"].to_pylist(), block["label"].to_pylist()
            self._counts[status].update(zip(members, labels, strict=True))

    def reject(self, row: Row | SetAside, reason: str, *, is_fault: bool = True) -> None:
        """Leave a row out, and log why. Only a fault counts towards `data.max_rejected`."""
        self.count("rejected", row)
        self._faults[str(row.source)] += is_fault
        self._reasons[kind_of(reason)] += 1
        entry = Rejection(self._files[row.source], row.row, reason, row.line or None, row.source)
        line = json.dumps(entry._asdict(), ensure_ascii=False) + "\n"
        self._rejected.write(line.encode(errors="backslashreplace"))

    def total(self, status: str) -> int:
        return self._counts[status].total() if status in self._counts else 0

    @property
    def bytes_written(self) -> int:
        return self._rejected.tell()

    def stats(self, kind: type[_StepStats], **own: Any) -> _StepStats:
        """The counts so far, with the fields that this kind of stats has of its own."""
        by_label: dict[str, Counter[str]] = defaultdict(Counter)
        by_source: dict[str, dict[str, ByLabel]] = defaultdict(dict)
        for status, counts in sorted(self._counts.items()):
            for (member, label), rows in sorted(counts.items()):
                key = UNLABELLED if label == NO_LABEL else str(label)
                by_label[status][key] += rows
                by_source[str(member)].setdefault(status, {})[key] = rows
        totals = {status: counts.total() for status, counts in by_label.items()}
        return kind(
            **totals | own,
            by_label={status: dict(sorted(by.items())) for status, by in by_label.items()},
            by_source=by_source,
            rejected_by_file=+self._faults,
            reasons=dict(self._reasons.most_common(20)),
        )


def check_rejected(outputs: Sequence[Output], limit: float | None) -> None:
    """Fail if the steps so far, download first, set aside too much of any one file.

    This check runs outside the cached steps, so that raising the limit repeats no work.
    """
    if limit is None:
        return
    files = DownloadStats.of(outputs[0]).files
    by_file: Counter[str] = Counter()
    for output in outputs:
        by_file.update(RowStats.of(output).rejected_by_file)
    is_total_within_limit = by_file.total() <= limit * sum(file.rows for file in files)
    for index, file in enumerate(files):
        faults = by_file[str(index)]
        # In a small file one bad row is a large share, and does not show that the file is broken.
        is_isolated = is_total_within_limit and faults == 1
        if faults <= limit * file.rows or is_isolated:
            continue
        entries = (entry for entry in rejections(outputs) if entry.source == index)
        shown = [
            f"  {place(file.name, each.row, each.line)}: {under(file.section, each.reason)}"
            for each in islice(entries, _SHOWN)
        ]
        raise BadInput(
            f"{f'{file.section}: ' if file.section else ''}"
            f"{faults:,} of the {file.rows:,} rows of {file.name} cannot be used, which is "
            f"more than data.max_rejected ({limit:.0%}) allows. "
            "Fix them, or raise data.max_rejected to train on the rest.\n" + "\n".join(shown) + "\n"
            f"They are listed in {outputs[-1].folder / REJECTED}."
        )


def rejections(outputs: Sequence[Output]) -> Iterator[Rejection]:
    for output in outputs:
        with (output.folder / REJECTED).open("rb") as lines:
            yield from map(Rejection.parse, lines)


def kind_of(reason: str) -> str:
    """The heading under which reports count a reason: what it says before a row's details."""
    return reason.partition(": ")[0]


def place(file: str, row: int, line: int | None) -> str:
    return f"{file}, row {row}" + (f" (line {line})" if line and line != row else "")
