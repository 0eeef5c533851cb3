"""`train.incremental`: whether a run trains in full, from the base model, or only adds an
*increment* to the champion. Where there is any doubt, it trains in full and says why."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np
import pandas as pd

from sft_core.base.digests import digest_of
from sft_core.base.frozen import Frozen
from sft_core.config.layers import changed_keys
from sft_core.config.settings import Recipe
from sft_core.data.balance import LEFT_OUT, BalanceSettings
from sft_core.data.tables import TRAINING
from sft_core.evaluation.gate import TRIES_OF_AN_INCREMENT
from sft_core.model.files import start_work
from sft_core.pipeline.model_refs import Parent
from sft_core.pipeline.plan import setting_changed
from sft_core.store import Do, Figures, Home, Output, Part, Work
from sft_core.store.champions import intact_folder
from sft_core.store.models import LEARNT, Increment
from sft_core.store.outputs import KeyParts, part_of
from sft_core.store.runs import Decision
from sft_core.text.encoding import TokenizeSettings
from sft_core.text.rendering import TemplateSettings
from sft_core.text.token_rows import TokenRows
from sft_core.training.batching import BatchSchedule
from sft_core.training.job import TrainingSettings
from sft_core.training.launcher import tokens_to_train
from sft_core.training.learnt import learnable, withdrawn
from sft_core.training.replay import increment_order

# With the default replay, an increment for this share of new rows costs 4/5 of a full training.
_MOST_NEW = 0.2
# An increment's peak learning rate, as a share of the recipe's, and the share of its steps that
# lead up to it. The recipe's own warm-up may be longer than all of it.
# docs/performance.md has the experiment.
PEAK_RATE, _WARMUP = 0.5, 0.2


class Mode(Frozen):
    """What kind of training a run has. Its fields are among the train step's figures."""

    mode: Literal["full", "incremental"] = "full"
    mode_because: str = "train.incremental is off"
    tries: int = 1
    """How many of the run's models may face the gate, which shares its risk among them."""
    full_tokens: int | None = None
    """Those of a full training on this run's rows."""
    new_rows: int | None = None
    """For an increment. It is 0 if the champion's own training stands."""
    replayed_rows: int | None = None

    @property
    def figures(self) -> Figures:
        return self.model_dump(exclude={"tries"}, exclude_none=True)

    @property
    def has_fallback(self) -> bool:
        return self.mode == "incremental" and self.tries > 1


class Trained(Output):
    """The train step's result for a recipe with `train.incremental`."""

    mode: Mode


def mode_of(trained: Output) -> Mode:
    return trained.mode if isinstance(trained, Trained) else Mode()


@dataclass(frozen=True)
class Training:
    mode: Mode
    work: Work
    tokens: int
    """Those that the work trains on, if it is not cached."""
    start: Work | None = None
    """For an increment, the work that copies the champion."""

    def do(self, do: Do) -> Output:
        start = {"start": do(self.start).part("start")} if self.start else {}
        return do(replace(self.work, inputs={**self.work.inputs, **start}))


def in_full(full: Work, because: str, tries: int = 1) -> Training:
    """`full` is the training from the base model."""
    tokens = tokens_to_train(full)
    return Training(Mode(mode_because=because, tries=tries, full_tokens=tokens), full, tokens)


def fallback(full: Work, refused: Decision) -> Training:
    because = f"the gate refused the increment: {refused.finding.removesuffix('.')}"
    return in_full(full, because, refused.tries)


@dataclass(frozen=True)
class ModeChooser:
    """For a run that has a champion. It writes nothing, and the same pins give the same choice."""

    home: Home
    recipe: Recipe
    parent: Parent
    full: Work
    examples: Output
    """The balance step's result."""
    tokenizer: Part

    def choose(self) -> Training:
        is_free = not self.parent.is_forced
        if is_free and (because := self._other_settings() or self._withdrawn_rows()):
            return in_full(self.full, because)
        if not self._is_new.any():
            return self._as_it_is()
        if is_free and (because := self._call_for_a_new_start()):
            return in_full(self.full, because)
        return self._increment()

    def _other_settings(self) -> str | None:
        """How the champion was trained otherwise than this recipe says."""
        champion, now = self.parent.champion, self.full.key_parts
        if not (champion.lineage and champion.lineage.key and LEARNT in champion.files):
            return "an earlier release trained the champion, and kept no list of what it learnt"
        then = self._champions_key
        if "start" in then.inputs and not champion.increment:
            return "the champion was trained with train.init_from"
        if then.inputs["weights"] != now.inputs["weights"]:
            return "the base model changed"
        if then.version != now.version:
            return "this version of sft trains differently"
        own = {key: value for key, value in then.settings.items() if key != "increment"}
        changes = [setting_changed("train", *each) for each in changed_keys(own, now.settings)]
        if then.inputs["rows"] != now.inputs["rows"]:  # Or they have made no difference.
            of_rows = changed_keys(_row_settings(champion.recipe), _row_settings(self.recipe))
            changes += [setting_changed("balance", *each) for each in of_rows]
        return ", and ".join(changes)

    def _withdrawn_rows(self) -> str | None:
        left_out = pd.read_parquet(self.examples.folder / LEFT_OUT)
        gone = withdrawn(self._learnt, learnable(self._rows), left_out)
        tokenizer = part_of(self.home.root, self.parent.champion.files, "tokenizer")
        if gone.rewritten and tokenizer.digest != self.tokenizer.digest:
            return "the chat template or the tokenizer changed"
        counts = (f"{n:,} {how.replace('_', ' ')}" for how, n in gone._asdict().items() if n)
        listed = ", ".join(counts)
        return f"rows that the champion learnt have changed: {listed}" if listed else None

    def _call_for_a_new_start(self) -> str | None:
        if self.parent.follows_rollback:
            return "there has been a rollback since the last promotion"
        if (share := self._is_new.mean()) > _MOST_NEW:
            return f"{share:.0%} of the rows are new, which is more than {_MOST_NEW:.0%}"
        if len(self.parent.champion.ancestry) > (most := self.recipe.train.max_increments):
            return f"the increments in a row have reached train.max_increments, {most}"
        return None

    def _as_it_is(self) -> Training:
        """The champion's own training, whose output `sft gc` keeps."""
        work, champion = Work.stored(self._champions_key), self.parent.champion
        if not (self.parent.is_forced or work.find(self.home)):
            return in_full(self.full, "the champion's training is no longer in the store")
        mode = Mode(
            mode="incremental" if champion.increment else "full",
            mode_because=f"no row is new since {champion.tag}",
            full_tokens=tokens_to_train(self.full),
            new_rows=0,
        )
        return Training(mode, work, 0)

    def _increment(self) -> Training:
        rows, is_new, settings = self._rows, self._is_new, self._settings
        champion = self.parent.champion
        table, replay = self.examples.folder / TRAINING, self.recipe.train.replay
        seed = int(digest_of([settings.seed, champion.id])[:8], 16)
        order = increment_order(rows, table, is_new, settings, replay, seed)
        schedule, new = BatchSchedule.of(rows, settings, order), int(is_new[rows.distinct].sum())
        increment = Increment(
            ancestors=champion.ancestry,
            new_rows=new,
            order=digest_of(order.tolist()),
            warmup_steps=int(_WARMUP * schedule.steps),
            learning_rate=PEAK_RATE * settings.learning_rate,
        )
        mode = Mode(
            mode="incremental",
            mode_because=f"{new:,} of {len(rows.distinct):,} rows are new since {champion.tag}",
            tries=TRIES_OF_AN_INCREMENT,
            full_tokens=tokens_to_train(self.full),
            new_rows=new,
            replayed_rows=len(np.unique(rows.examples["id"][order[~is_new[order]]])),
        )
        how = {**self.full.how, "order": order}
        work = replace(self.full, settings=settings.but(increment=increment), how=how)
        return Training(mode, work, schedule.tokens(rows), start_work(self.parent.pin(self.home)))

    @property
    def _champions_key(self) -> KeyParts:
        lineage = self.parent.champion.lineage
        assert lineage and lineage.key
        return lineage.key

    @property
    def _settings(self) -> TrainingSettings:
        assert isinstance(self.full.settings, TrainingSettings)
        return self.full.settings

    @cached_property
    def _rows(self) -> TokenRows:
        return TokenRows(self.full.inputs["rows"].path)

    @cached_property
    def _learnt(self) -> pd.DataFrame:
        """From an increment's copy of the champion if there is one, as that may outlast it."""
        parent = self.parent
        if copy := start_work(parent.pin(self.home)).find(self.home):
            return pd.read_parquet(copy.folder / "start" / LEARNT)
        return pd.read_parquet(intact_folder(self.home, parent.track, parent.champion) / LEARNT)

    @cached_property
    def _is_new(self) -> np.ndarray:
        """For each example of an epoch."""
        return ~pd.Series(self._rows.examples["id"]).isin(self._learnt.id).to_numpy()


def _row_settings(recipe: Recipe) -> dict[str, Any]:
    """Those that decide which rows are trained on, how often, and in what words."""
    steps = (
        BalanceSettings.of(recipe),
        TemplateSettings.of(recipe),
        TokenizeSettings.of(recipe.data),
    )
    found = {key: it for each in steps for key, it in each.model_dump(mode="json").items()}
    return found | recipe.data.model_dump(mode="json", include={"junk", "group_by"})
