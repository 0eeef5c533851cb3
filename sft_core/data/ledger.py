"""Counts what becomes of each row in a data step, and lists the rows that are set aside."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

from sft_core.base.errors import BadInput
from sft_core.data.tables import Row, SetAside
from sft_core.store import Figures, Output

REJECTED = "rejected.jsonl"
_SHOWN = 5


class Ledger(ExitStack):
    def __init__(self, output: Path, files: Sequence[str]) -> None:
        super().__init__()
        self._files = files
        self._rejected = (output / REJECTED).open("w", encoding="utf-8", errors="backslashreplace")
        self.enter_context(self._rejected)
        self._fates: dict[str, Counter[str]] = defaultdict(Counter)
        self._faults: Counter[str] = Counter()
        self._reasons: Counter[str] = Counter()

    def count(self, fate: str, label: int) -> None:
        """Count a row under its fate: what became of it, such as `train` or `repeats`."""
        self._fates[fate][str(label) if label >= 0 else "none"] += 1

    def reject(self, row: Row | SetAside, reason: str, *, is_fault: bool = True) -> None:
        """Leave a row out, and log why. Only a fault counts towards `data.max_rejected`."""
        self.count("rejected", row.label)
        self._faults[str(row.source)] += is_fault
        self._reasons[kind_of(reason)] += 1
        entry = {"file": self._files[row.source], "row": row.row, "reason": reason}
        place = {"line": row.line or None, "source": row.source}
        self._rejected.write(json.dumps(entry | place, ensure_ascii=False) + "\n")

    @property
    def figures(self) -> Figures:
        return {
            **{fate: counts.total() for fate, counts in self._fates.items()},
            "by_label": {fate: dict(sorted(by.items())) for fate, by in self._fates.items()},
            "rejected_by_file": dict(+self._faults),
            "reasons": dict(self._reasons.most_common(20)),
        }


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
        entries = (entry for entry in _rejections(outputs) if entry["source"] == index)
        shown = [
            f"  {place(file['name'], entry['row'], entry['line'])}: {entry['reason']}"
            for entry in islice(entries, _SHOWN)
        ]
        raise BadInput(
            f"{faults:,} of the {file['rows']:,} rows of {file['name']} cannot be used, which is "
            f"more than data.max_rejected ({limit:.0%}) allows:\n" + "\n".join(shown) + "\n"
            f"They are listed in {outputs[-1].folder / REJECTED}. "
            "Fix them, or raise data.max_rejected to train on the rest."
        )


def _rejections(outputs: Sequence[Output]) -> Iterator[dict[str, Any]]:
    for output in outputs:
        with (output.folder / REJECTED).open("rb") as lines:
            yield from map(json.loads, lines)


def file_names(downloaded: Output) -> tuple[str, ...]:
    return tuple(file["name"] for file in downloaded.figures.get("files", ()))
