"""Counts what becomes of each row in a data step, and lists the rows that are set aside."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from sft_core.base.errors import BadInput
from sft_core.data.source import under
from sft_core.data.tables import Row, SetAside
from sft_core.store import Figures, Output

REJECTED = "rejected.jsonl"
FATES = {
    "rows": "read",
    "train": "to training",
    "holdout": "to validation",
    "selection": "set aside for train.keep_best",
    "gate": "kept for the gate",
    "filtered": "left out by data.where",
    "rejected": "set aside",
    "conflict": "with two labels",
    "leak": "in a group of the validation split",
    "crossing": "of a question that is on the other side of the split",
    "repeats": "repeats",
    "contaminated": "left out by data.decontaminate",
    "unmixed": "of a problem whose solutions are all right or all wrong",
    "over_per_problem": "past per_problem",
    "weighted_out": "left out by their weight",
    "undersampled": "undersampled",
    "over_max_rows": "past max_rows",
    "too_long": "too long",
}
"""What can become of a row, and how reports say it."""

_SHOWN = 5


class RowStats(ExitStack):
    def __init__(self, output: Path, files: Sequence[str]) -> None:
        super().__init__()
        self._files = files
        self._rejected = self.enter_context((output / REJECTED).open("wb"))
        self._fates: dict[str, Counter[tuple[int, int]]] = defaultdict(Counter)
        self._faults: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()

    def count(self, fate: str, row: Row | SetAside) -> None:
        """Count a row under its fate: what became of it, such as `train` or `repeats`."""
        self._fates[fate][row.member, row.label] += 1

    def count_many(self, fate: str, member: int, label: int, rows: int) -> None:
        if rows:
            self._fates[fate][member, label] += rows

    def count_block(self, fate: str, block: pa.Table) -> None:
        if len(block):
            members, labels = block["member"].to_pylist(), block["label"].to_pylist()
            self._fates[fate].update(zip(members, labels, strict=True))

    def total(self, fate: str) -> int:
        return self._fates[fate].total() if fate in self._fates else 0

    @property
    def bytes_written(self) -> int:
        return self._rejected.tell()

    def reject(self, row: Row | SetAside, reason: str, *, is_fault: bool = True) -> None:
        """Leave a row out, and log why. Only a fault counts towards `data.max_rejected`."""
        self.count("rejected", row)
        self._faults[str(row.source)] += is_fault
        self._reasons[kind_of(reason)] += 1
        entry = {"file": self._files[row.source], "row": row.row, "reason": reason}
        place = {"line": row.line or None, "source": row.source}
        line = json.dumps(entry | place, ensure_ascii=False) + "\n"
        self._rejected.write(line.encode(errors="backslashreplace"))

    @property
    def figures(self) -> Figures:
        """`by_source` has the same as `by_label`, under each source's index in the mix."""
        by_label: dict[str, Counter[str]] = defaultdict(Counter)
        by_source: dict[str, dict[str, dict[str, int]]] = defaultdict(dict)
        for fate, counts in sorted(self._fates.items()):
            for (member, label), rows in sorted(counts.items()):
                by_label[fate][label_key(label)] += rows
                by_source[str(member)].setdefault(fate, {})[label_key(label)] = rows
        return {
            **{fate: counts.total() for fate, counts in by_label.items()},
            "by_label": {fate: dict(sorted(by.items())) for fate, by in by_label.items()},
            "by_source": dict(by_source),
            "rejected_by_file": dict(+self._faults),
            "reasons": dict(self._reasons.most_common(20)),
        }


def label_key(label: int) -> str:
    return str(label) if label >= 0 else "none"


def kind_of(reason: str) -> str:
    """The general part of a rejection reason. Details of the row follow the first colon."""
    return reason.partition(": ")[0]


def place(file: str, row: int, line: int | None) -> str:
    return f"{file}, row {row}" + (f" (line {line})" if line and line != row else "")


def check_rejected(outputs: Sequence[Output], limit: float | None) -> None:
    """Fail if the steps so far, download first, set aside too much of any one file.

    This check runs outside the cached steps, so that raising the limit repeats no work.
    """
    if limit is None:
        return
    files = outputs[0].figures["files"]
    by_file: Counter[str] = Counter()
    for output in outputs:
        by_file.update(output.figures["rejected_by_file"])
    is_total_within_limit = by_file.total() <= limit * sum(file["rows"] for file in files)
    for index, file in enumerate(files):
        faults = by_file[str(index)]
        # In a small file one bad row is a large share, and does not show that the file is broken.
        is_isolated = is_total_within_limit and faults == 1
        if faults <= limit * file["rows"] or is_isolated:
            continue
        entries = (entry for entry in rejections(outputs) if entry["source"] == index)
        section = file.get("section")
        shown = [
            f"  {place(file['name'], each['row'], each['line'])}: {under(section, each['reason'])}"
            for each in islice(entries, _SHOWN)
        ]
        raise BadInput(
            f"{f'{section}: ' if section else ''}"
            f"{faults:,} of the {file['rows']:,} rows of {file['name']} cannot be used, which is "
            f"more than data.max_rejected ({limit:.0%}) allows. "
            "Fix them, or raise data.max_rejected to train on the rest.\n" + "\n".join(shown) + "\n"
            f"They are listed in {outputs[-1].folder / REJECTED}."
        )


def rejections(outputs: Sequence[Output]) -> Iterator[dict[str, Any]]:
    for output in outputs:
        with (output.folder / REJECTED).open("rb") as lines:
            yield from map(json.loads, lines)


def file_names(downloaded: Output) -> tuple[str, ...]:
    return tuple(file["name"] for file in downloaded.figures.get("files", ()))
