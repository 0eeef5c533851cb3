"""Whether a new version of the data steps would cost a training, for `sft plan` to say.

Their keys change with their code, but training goes by the bytes that they write. So only doing
them can tell. They are done in a scratch folder, and fetch no weights.
"""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Literal

from sft_core.base.locations import is_hub_id
from sft_core.config.recipe import Resolved
from sft_core.config.setting_changes import changed_keys
from sft_core.model.files import weights_digest
from sft_core.pipeline import works as steps
from sft_core.pipeline.dry_run import Prepared
from sft_core.pipeline.pins import Pins
from sft_core.store.home import Home
from sft_core.store.outputs import UNBUILT, KeyParts, Output, Work
from sft_core.store.runs import RunKeys, all_runs, summarized

CORRECTED = (
    "this version corrects how these rows are read or templated, so the trained tokens change "
    "(`sft preview` shows them, and the manual's Upgrading page says why)"
)

_TEXT_STEPS = ("download", "tokenizer", "balance", "template", "tokenize")
_PLACES = ("sources.names", "model.name", "model.revision")


class _OtherCause(Exception):
    """More than the code has changed, and the plan names that."""


def upgrade_effect(
    home: Home, resolved: Resolved, pins: Pins
) -> tuple[Literal["cached"]] | tuple[Literal["run"], str] | None:
    """The status of training and its reason, or None if no new version has a part in it."""
    recipe = resolved.recipe
    keys = (RunKeys.of(home, run.id).keys for run in all_runs(home) if run.line == resolved.track)
    then = next((each for each in keys if {"train", *_TEXT_STEPS} <= each.keys()), None)
    probes = (steps.rows(recipe, pins), steps.template(recipe, UNBUILT, UNBUILT, ()))
    if not then or all(work.version == then[work.step].version for work in probes):
        return None

    def rehearse(work: Work) -> Output:
        if not _is_alike(then[work.step], work.key_parts):
            raise _OtherCause
        return work.find(home) or work.do(Home(Path(scratch)))

    with TemporaryDirectory(dir=home.root) as scratch:
        try:
            prepared = Prepared(recipe, pins, rehearse, for_model=False)
            tokens = prepared.tokens
        except _OtherCause:
            return None
        trained = then["train"].inputs
        if prepared.inputs.tokenizer.digest != then["template"].inputs["tokenizer"]:
            return None
        if tokens.part("train").digest != trained["rows"]:
            return "run", CORRECTED
        if not is_hub_id(pins.model.name):
            digest = weights_digest(pins.model)
        elif pins.model.model_dump() == then["tokenizer"].settings["model"]:
            digest = trained["weights"]
        else:
            return None
        inputs = prepared.inputs.but(weights=UNBUILT.but(digest=digest), start=UNBUILT)
        return ("cached",) if steps.train(home, recipe, inputs, tokens).find(home) else None


def _is_alike(then: KeyParts, now: KeyParts) -> bool:
    changes = changed_keys(summarized(then).settings, summarized(now).settings)
    return all(key in _PLACES for key, _, _ in changes)
