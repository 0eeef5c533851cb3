"""`SampleBank`: what one model has generated under one set of sampling settings, sample by sample.

It is a SQLite file, so a kill loses no sample that was added, and several workers can add at once.
A grader keeps its grades in one too: each is the only sample of what was graded.
"""

import sqlite3
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

from sft_core.base.errors import MAKE_ROOM, Failure, excerpt
from sft_core.base.frozen import Document

BANK = "samples.sqlite"

_FORMAT = 1
_LOCK_SECONDS = 600
# The default journal is used, since SQLite's write-ahead log does not work on a network disk.
_SCHEMA = f"""
    BEGIN IMMEDIATE;
    CREATE TABLE IF NOT EXISTS samples (
        prompt INTEGER, number INTEGER, text TEXT, tokens INTEGER, cut_off INTEGER,
        UNIQUE (prompt, number)
    );
    PRAGMA user_version = {_FORMAT};
    COMMIT;
"""
# SQLite does not notice a changed byte inside a text. The second release kept no checksums.
_CHECKSUMS = "CREATE TABLE IF NOT EXISTS checksums (sample INTEGER PRIMARY KEY, checksum INTEGER)"
_REMEDIES = {
    **dict.fromkeys((sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR), MAKE_ROOM),
    **dict.fromkeys((sqlite3.SQLITE_BUSY, sqlite3.SQLITE_LOCKED), "Another program holds it."),
    **dict.fromkeys(
        (sqlite3.SQLITE_READONLY, sqlite3.SQLITE_CANTOPEN, sqlite3.SQLITE_PERM),
        "Check that it and its folder can be written to.",
    ),
}
"""For the errors that are not the file's fault."""


class Origin(Document):
    """What decides a bank's samples, beside the model's weights and the sampling settings."""

    end_tokens: tuple[int, ...]
    is_endpoint: bool
    """Nothing shows which model is behind an endpoint, so it never speaks for one of ours."""
    command: str | None

    @property
    def key(self) -> list[object]:
        return [self.end_tokens, self.is_endpoint, self.command]


class Sample(NamedTuple):
    prompt: int
    """The prompt's key."""
    number: int
    """Which of the prompt's samples this is, from 0."""
    text: str
    tokens: int
    cut_off: bool


class SampleBank:
    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def __len__(self) -> int:
        # Nothing is ever deleted, so the last row's id is the count, and takes no scan.
        return self._connection.execute("SELECT max(rowid) FROM samples").fetchone()[0] or 0

    def add(self, samples: Iterable[Sample]) -> None:
        with self._connection as connection:
            connection.execute(_CHECKSUMS)
            for sample in samples:
                added = connection.execute(
                    "INSERT OR IGNORE INTO samples VALUES (?,?,?,?,?)", sample
                )
                if added.rowcount:
                    row = added.lastrowid, _checksum(sample)
                    connection.execute("INSERT OR REPLACE INTO checksums VALUES (?,?)", row)

    def check(self) -> None:
        """Read the whole file. A damaged index would hide samples, which would be made again."""
        [finding] = self._connection.execute("PRAGMA integrity_check(1)").fetchone()
        if finding != "ok":
            raise sqlite3.DatabaseError(finding.splitlines()[-1])

    def missing(self, prompt: int, numbers: Iterable[int]) -> tuple[int, ...]:
        found = self._connection.execute("SELECT number FROM samples WHERE prompt = ?", [prompt])
        stored = {number for (number,) in found}
        return tuple(number for number in numbers if number not in stored)

    def first(self, prompt: int, count: int) -> list[Sample]:
        """Those of the prompt's first `count` samples that are stored, in order."""
        is_summed = self._connection.execute("PRAGMA table_info(checksums)").fetchall()
        checksum = "(SELECT checksum FROM checksums WHERE sample = samples.rowid)"
        query = f"""SELECT *, {checksum if is_summed else "NULL"} FROM samples
            WHERE prompt = ? AND number < ? ORDER BY number"""
        samples = []
        for *row, stored in self._connection.execute(query, [prompt, count]):
            is_whole = list(map(type, row)) == [int, int, str, int, int]
            if not is_whole or stored not in (None, _checksum(row)):
                raise sqlite3.DatabaseError("a sample has changed since it was stored")
            samples.append(Sample(*row)._replace(cut_off=bool(row[-1])))
        return samples


@contextmanager
def opened_bank(file: Path | None) -> Iterator[SampleBank]:
    """The bank in that file, which is created if need be. With None, an empty one."""
    if file:
        file.parent.mkdir(parents=True, exist_ok=True)
    connection = sqlite3.connect(file or ":memory:", timeout=_LOCK_SECONDS)
    try:
        [stored_format] = connection.execute("PRAGMA user_version").fetchone()
        if stored_format > _FORMAT:
            raise Failure(f"{file} was written by a newer sft. Upgrade to read it.")
        if not stored_format:
            connection.executescript(_SCHEMA)
        yield SampleBank(connection)
    except (sqlite3.DatabaseError, UnicodeDecodeError) as error:  # Its message may quote the file.
        if remedy := _REMEDIES.get(getattr(error, "sqlite_errorcode", 0) & 0xFF):
            raise Failure(f"The samples in {file} cannot be used: {error}. {remedy}") from None
        advice = "Restore it, or move it away to sample again."
        raise Failure(f"{file} is damaged: {excerpt(str(error))}. {advice}") from None
    finally:
        connection.close()


def prompt_key(text: str) -> int:
    """A text's name in a bank. SQLite's integers are signed."""
    return xxhash.xxh3_64_intdigest(text.encode()) >> 1


def _checksum(sample: Sequence[Any]) -> int:
    prompt, number, text, tokens, cut_off = sample
    return zlib.crc32(f"{prompt} {number} {tokens} {cut_off:d} {text}".encode())
