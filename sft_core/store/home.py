"""The layout of SFT_HOME."""

import fcntl
import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from platformdirs import user_data_path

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
        path = self.root / "locks" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another run to finish %s", purpose)
                fcntl.flock(file, fcntl.LOCK_EX)
            yield
