"""The template step: render every row, on all cores where there are enough rows to repay that."""

import os
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path

from joblib import Parallel, delayed

from sft_core.base.digests import source_version
from sft_core.config.settings import Recipe
from sft_core.data.ledger import Ledger
from sft_core.data.source import Table
from sft_core.data.tables import Row, SetAside, TableWriter, count_rows, read_blocks
from sft_core.host.hardware import cores
from sft_core.host.processes import die_with
from sft_core.store import Figures, Part, Work
from sft_core.text.profile import Profile
from sft_core.text.rendering import Renderer, TemplateSettings, warn_of_unread_options

# For fewer rows than this, a process does not repay the second that it takes to start.
_ROWS_PER_PROCESS = 15_000


def template_work(recipe: Recipe, table: Table, tokenizer: Part, to_score: bool = False) -> Work:
    version = source_version(("text/*.py", "data/*.py"), ("pyarrow", "transformers", "jinja2"))
    settings = TemplateSettings.of(recipe).but(rows_text_only=to_score or None)
    inputs = {"rows": table.rows, "tokenizer": tokenizer}
    how = {"files": table.files, "model_name": recipe.model.template_name}
    return Work("template", version, template, settings, inputs, how)


def template_stream(
    recipe: Recipe, tokenizer: Path, rows: Iterable[Row | SetAside]
) -> Iterator[Row | SetAside]:
    """Render rows one by one, as the template step does, but store nothing."""
    settings, profile = TemplateSettings.of(recipe), Profile.read(tokenizer)
    warn_of_unread_options(settings, profile)
    return map(Renderer(settings, profile, recipe.model.template_name).render_row, rows)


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
    with Ledger(output, files) as ledger:
        for table in sorted(rows.glob("*.parquet")) if rows.is_dir() else [rows]:
            processes = max(1, min(cores(), 16, count_rows(table) // _ROWS_PER_PROCESS))
            orphans = {"initializer": die_with, "initargs": (os.getpid(),)} if processes > 1 else {}
            blocks = Parallel(processes, return_as="generator", batch_size=1, **orphans)(
                delayed(_render)(block, settings, profile, model_name)
                for block in read_blocks(table)
            )
            with TableWriter(output / "rows" / table.name) as writer:
                for row in chain.from_iterable(blocks):
                    if isinstance(row, SetAside):
                        ledger.reject(row, row.reason)
                    else:
                        ledger.count(table.stem, row.label)
                        writer.add(row)
    return ledger.figures


def _render(
    block: list[Row], settings: TemplateSettings, profile: Profile, model_name: str
) -> list[Row | SetAside]:
    return list(map(Renderer(settings, profile, model_name).render_row, block))
