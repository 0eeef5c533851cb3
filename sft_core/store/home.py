"""The layout of SFT_HOME."""

import fcntl
import logging
import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Self

from sft_core.base.errors import Failure
from sft_core.base.locations import home_folder

log = logging.getLogger(__name__)

GC_LOCK = "sweeping"
"""Garbage collection holds this lock. Take it as shared to keep outputs from being deleted."""

_PATH_IN_HOME = re.compile(
    r".*/((?:outputs|champions)/[^/]+/[0-9a-f]{32}(?:/[^/]+)?|runs/[0-9a-f-]{36}/[^/]+)"
)


@dataclass(frozen=True)
class Home:
    """The folder where sft keeps its state (SFT_HOME): the paths inside it, and its file locks."""

    root: Path

    @classmethod
    def default(cls) -> Self:
        return cls(home_folder())

    def output(self, step: str, key: str) -> Path:
        return self.root / "outputs" / step / key

    def work(self, key: str) -> Path:
        return self.root / "work" / key

    def samples(self, key: str) -> Path:
        return self.root / "samples" / key

    def champions(self, track: str) -> Path:
        return self.root / "champions" / track

    @property
    def runs(self) -> Path:
        return self.root / "runs"

    @property
    def sweeps(self) -> Path:
        return self.root / "sweeps"

    @property
    def file_lists(self) -> Path:
        return self.root / "file-lists"

    @property
    def prefect(self) -> Path:
        return self.root / "prefect"

    def relocated(self, stored: Path) -> Path:
        """Map a stored path into this home, in case the home has been moved or copied since."""
        return self.root / found[1] if (found := _PATH_IN_HOME.fullmatch(str(stored))) else stored

    @contextmanager
    def lock(self, name: str, waiting_for: str = "", shared: bool = False) -> Iterator[None]:
        """Hold a lock that the kernel releases if this process dies, however it dies."""
        with self._lock_file(name) as file:
            if not _try_lock(file, shared):
                with waiting(waiting_for) if waiting_for else nullcontext():
                    fcntl.flock(file, fcntl.LOCK_SH if shared else fcntl.LOCK_EX)
            yield

    @contextmanager
    def lock_if_free(self, name: str, shared: bool = False) -> Iterator[bool]:
        with self._lock_file(name) as file:
            yield _try_lock(file, shared)

    def is_locked(self, name: str) -> bool:
        with self.lock_if_free(name, shared=True) as free:
            return not free

    def using(self, folder: Path) -> AbstractContextManager[None]:
        """Keep `sft gc` from deleting this output or champion. Unlike its key's own lock, this may
        be held for weeks, as it does not keep a run from building a damaged output again."""
        return self.lock(f"using-{folder.name}", shared=True)

    def is_used(self, folder: Path) -> bool:
        if not (self.root / "locks" / (name := f"using-{folder.name}")).exists():
            return False
        with self.lock_if_free(name) as free:
            return not free

    def lock_holder_file(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.json"

    def _lock_file(self, name: str) -> IO[str]:
        try:
            (self.root / "locks").mkdir(parents=True, exist_ok=True)
            return (self.root / "locks" / name).open("a+")
        except OSError as error:
            raise Failure(f"SFT_HOME cannot be written to: {error}") from None


@contextmanager
def waiting(what: str) -> Iterator[None]:
    log_wait(what)
    yield
    log_wait("")


def log_wait(what: str, blocked: bool = False) -> None:
    """Log a wait, or with "" its end, marked so that a log handler can show it as a state.
    `blocked` says that it will not end until someone acts."""
    level, message = logging.WARNING if blocked else logging.INFO, f"Waiting for {what}"
    marks = {"waiting": what, "blocked": blocked}
    log.log(level, "%s", message if what else "Done waiting", extra=marks)


def _try_lock(file: IO[str], shared: bool) -> bool:
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
