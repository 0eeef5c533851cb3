"""The template step: render every row, on all cores where there are enough rows to repay that."""

import os
from collections.abc import Sequence
from pathlib import Path

from joblib import Parallel, delayed

from sft_core.base.errors import Unusable
from sft_core.data.example import Example
from sft_core.data.ledger import Ledger
from sft_core.data.tables import Row, TableWriter, count_rows, read_blocks
from sft_core.host.hardware import cores
from sft_core.host.processes import die_with
from sft_core.store.outputs import Figures
from sft_core.text.profile import Profile
from sft_core.text.rendering import Renderer, TemplateSettings, warn_of_unread_options

# For fewer rows than this, a process does not repay the second that it takes to start.
_ROWS_PER_PROCESS = 15_000


def template(
    settings: TemplateSettings,
    output: Path,
    rows: Path,
    tokenizer: Path,
    files: Sequence[str],
    model_name: str,
) -> Figures:
    profile = Profile.read(tokenizer)
    warn_of_unread_options(settings, profile)
    (output / "rows").mkdir()
    with Ledger(output, files) as ledger:
        for table in sorted(rows.glob("*.parquet")) if rows.is_dir() else [rows]:
            processes = max(1, min(cores(), 16, count_rows(table) // _ROWS_PER_PROCESS))
            orphans = {"initializer": die_with, "initargs": (os.getpid(),)} if processes > 1 else {}
            blocks = Parallel(processes, return_as="generator", batch_size=1, **orphans)(
                delayed(_render)(block, settings, profile, model_name)
                for block in read_blocks(table)
            )
            with TableWriter(output / "rows" / table.name) as writer:
                for block in blocks:
                    for row, reason in block:
                        if reason:
                            ledger.reject(row, reason)
                        else:
                            ledger.count(table.stem, row.label)
                            writer.add(row)
    return ledger.figures


def _render(
    block: list[Row], settings: TemplateSettings, profile: Profile, model_name: str
) -> list[tuple[Row, str | None]]:
    renderer = Renderer(settings, profile, model_name)
    results: list[tuple[Row, str | None]] = []
    for row in block:
        try:
            rendered = renderer.render(Example.model_validate_json(row.body))
            results.append((row._replace(body=rendered.model_dump_json()), None))
        except Unusable as reason:
            results.append((row, str(reason)))
    return results
