"""Which questions a model was trained on, in whatever instructions they were wrapped.

Training notes only hashes of its rows. Their questions are looked up in the tables of the store,
and a champion keeps a copy, since its data may be gone long before it is.
"""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
from numpy.typing import NDArray

from sft_core.base.digests import digest_of, source_version
from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.data.file_rows import group_of
from sft_core.data.questions import among, clauses_of, question_of, row_asking
from sft_core.data.tables import TableWriter, read_blocks, read_rows
from sft_core.store import Do, Figures, Home, Output, Part, Stats, Work
from sft_core.store.models import Model

log = logging.getLogger(__name__)

QUESTIONS = "questions.parquet"
"""A row for each that a model was trained on, with its id, its group and its question."""

_SEEN = "seen.npy"
_PLACES = (
    "outputs/balance/*/rows/train.parquet",
    f"champions/*/*/{QUESTIONS}",
    "outputs/download/*/rows/*.parquet",
)
_MOST_CLAUSES = 60


class _Noted(Frozen):
    hashes: str
    """A digest of those that the model noted."""
    count: int
    found: int


class TrainedOnStats(Stats):
    lost: float
    """The share of the model's rows whose text the store no longer has."""


class _Asked(Frozen):
    questions: str | None = None
    """Their digest, unless they are the rows of a table."""
    groups: str | None = None
    """The digest of the model's groups, if the text of some is lost."""


def were_trained_on(
    home: Home, model: Model, asked: Part | Sequence[str], do: Do
) -> NDArray[np.bool_]:
    """For each of these questions, or rows of a table, whether the model was trained on a row that
    asks the same."""
    if not model.trained:
        count = pq.read_metadata(asked.path).num_rows if isinstance(asked, Part) else len(asked)
        return np.zeros(count, bool)
    trained = trained_questions(home, model, do)
    inputs, settings = {"trained": trained.part(QUESTIONS)}, _Asked()
    how: dict[str, object] = {}
    if isinstance(asked, Part):
        inputs["rows"] = asked
    else:
        settings, how["questions"] = _Asked(questions=digest_of(list(asked))), asked
    if lost := TrainedOnStats.of(trained).lost:
        log.warning(
            f"The store has lost {lost:.0%} of the text that model {model.id[:8]} was trained on. "
            "A question that those rows wrapped in an instruction is not recognized without it."
        )
        how["groups"] = groups = model.groups()
        settings = settings.but(groups=digest_of(groups.tolist()))
    return np.load(do(Work("seen", _version(), _find_seen, settings, inputs, how)).folder / _SEEN)


def trained_questions(home: Home, model: Model, do: Do) -> Output:
    """Its `QUESTIONS`, as far as the store has them."""
    column, hashes = ("id", ids) if len(ids := model.row_ids()) else ("group", model.groups())
    missing, places = np.unique(hashes), dict[Path, NDArray[np.bool_]]()
    count, digest = len(missing), digest_of(missing.tolist())
    with ExitStack() as held:
        for table in _tables(home, model):
            held.enter_context(home.using(_folder_of(table)))
            with suppress(FileNotFoundError):  # `sft gc` came first.
                own = pd.read_parquet(table, columns=[column])[column]
                if (is_wanted := own.isin(missing).to_numpy()).any():
                    places[table], missing = is_wanted, missing[~pd.Index(missing).isin(own)]
            if not len(missing):
                break
        settings = _Noted(hashes=digest, count=count, found=count - len(missing))
        return do(Work("trained-on", _version(), _copy_questions, settings, {}, {"places": places}))


def _tables(home: Home, model: Model) -> Iterator[Path]:
    """Those that may have the model's rows, the likeliest first."""
    yield from model.folder.parent.glob(QUESTIONS)
    for pattern in _PLACES:
        times = {}
        for table in home.root.glob(pattern):
            with suppress(FileNotFoundError):
                times[table] = table.stat().st_mtime_ns
        for table in sorted(times, key=times.__getitem__, reverse=True):
            with suppress(Failure):  # It is from a newer sft.
                if table.name == QUESTIONS or Output.at(_folder_of(table)):  # It is not damaged.
                    yield table


def _folder_of(table: Path) -> Path:
    return table.parent if table.name == QUESTIONS else table.parent.parent


def _copy_questions(
    settings: _Noted, output: Path, places: Mapping[Path, NDArray[np.bool_]]
) -> TrainedOnStats:
    """The tables may be an earlier version's, so only their text and noted hashes are used."""
    with TableWriter(output / QUESTIONS) as writer:
        for table, is_wanted in places.items():
            for rows, block in read_blocks(table, columns=["body", "id", "group"]):
                columns = block.filter(is_wanted[rows]).select(["body", "id", "group"]).to_pydict()
                for body, identity, group in zip(*columns.values(), strict=True):
                    writer.add(row_asking(question_of(body), identity, group))
    return TrainedOnStats(lost=1 - settings.found / max(settings.count, 1))


def _find_seen(
    _settings: _Asked,
    output: Path,
    trained: Path,
    rows: Path | None = None,
    questions: Sequence[str] = (),
    groups: NDArray[np.uint64] | None = None,
) -> Figures:
    if rows:
        questions = [question_of(row.body) for row in read_rows(rows)]
    recovered = [] if groups is None else list(_noted_passages(questions, set(groups.tolist())))
    theirs, others = among([trained], [*recovered, *questions])
    known, asked = np.split(others, [len(recovered)])
    np.save(output / _SEEN, seen := np.isin(asked, np.concatenate([theirs, known])))
    return {"seen": int(seen.sum())}


def _noted_passages(questions: Sequence[str], groups: set[int]) -> Iterator[str]:
    """A group's id is by default the hash of its question, so a passage with that hash is one."""
    for question in dict.fromkeys(questions):
        clauses = [each.text for each in clauses_of(question)]
        for start in range(len(clauses)):
            for end in range(start, min(start + _MOST_CLAUSES, len(clauses))):
                passage = "".join(clauses[start : end + 1])
                yield from (it for it in (passage, passage.strip(' "')) if group_of(it) in groups)


def _version() -> str:
    return source_version(("evaluation/exposure.py", "data/**/*.py"), ("pyarrow", "pandas"))
