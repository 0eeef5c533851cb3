"""For a source that is `by_line`: the lines of a file that no earlier download has read."""

import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import compress, islice
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any

import numpy as np
import xxhash

from sft_core.data.example import stable_hash
from sft_core.data.file_rows import SAMPLE_ROWS
from sft_core.data.reuse import NEW, Reuse

_BUFFER = 1 << 20


@contextmanager
def new_lines(
    file: Path, settings: dict[str, Any], earlier: Sequence[Path], listed_in: str
) -> Iterator[tuple[Reuse, Path]]:
    """Which lines are new, and a file of those alone. The first ones always count as new, as their
    columns decide how all are read. So do the `settings`."""
    with file.open("rb", _BUFFER) as lines, NamedTemporaryFile(dir=file.parent) as copy:
        columns = {name for line in islice(lines, SAMPLE_ROWS) for name in json.loads(line)}
        digest = partial(xxhash.xxh3_64_intdigest, seed=stable_hash([settings, sorted(columns)]))
        lines.seek(0)
        reuse = Reuse(np.fromiter(map(digest, lines), np.uint64), earlier, listed_in, in_order=True)
        reuse.outputs[:SAMPLE_ROWS] = NEW
        lines.seek(0)
        copy.writelines(compress(lines, reuse.is_new))
        copy.flush()
        yield reuse, Path(copy.name)
