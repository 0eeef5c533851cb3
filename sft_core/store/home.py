"""The layout of SFT_HOME."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from platformdirs import user_data_path

from sft_core.errors import Failure

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Home:
    root: Path

    @classmethod
    def default(cls) -> Self:
        return cls(Path(os.environ.get("SFT_HOME") or user_data_path("sft")).expanduser().resolve())

    def output(self, step: str, key: str) -> Path:
        return self.root / "outputs" / step / key

    def work(self, key: str) -> Path:
        return self.root / "work" / key

    def champions(self, line: str) -> Path:
        return self.root / "champions" / line

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def prefect(self) -> Path:
        return self.root / "prefect"

    @contextmanager
    def lock(self, name: str, purpose: str) -> Iterator[None]:
        """Hold a lock that the kernel releases if this process dies, however it dies."""
        if self.is_locked(name):
            log.info("Waiting for another run to finish %s", purpose)
        with self._lock_file(name) as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield

    def is_locked(self, name: str) -> bool:
        with self._lock_file(name) as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return True
        return False

    def _lock_file(self, name: str) -> IO[str]:
        try:
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            return (self.root / "locks" / name).open("w")
        except OSError as error:
            raise Failure(f"SFT_HOME cannot be written to: {error}") from None
