"""No order of promotions, rollbacks, gc and damage to the list loses a champion's weights."""

import shutil
from contextlib import suppress
from pathlib import Path
from tempfile import mkdtemp

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test

from sft_core.base.errors import Failure
from sft_core.release.publish import Publisher
from sft_core.store import gc
from sft_core.store.champions import champion_folder, champions_file
from sft_core.store.home import Home
from tests.support.league import WEIGHTS, League
from tests.support.rows import graded, write_jsonl

KEPT = 1
DAMAGE = {
    "moved away": lambda file: file.unlink(),
    "emptied": lambda file: file.write_text(""),
    "cut short": lambda file: file.write_bytes(file.read_bytes()[:300]),
    "blank": lambda file: file.write_text("{}"),
    "not an object": lambda file: file.write_text("[]"),
    "from a newer version": lambda file: file.write_text('{"format": 9}'),
}


@pytest.fixture(scope="module")
def league(tmp_path_factory, model_folder):
    """With five validated models, none of them promoted."""
    folder = tmp_path_factory.mktemp("league")
    data = write_jsonl(folder / "rows.jsonl", graded(100))
    league = League(folder, model_folder(), data, keep={"champions": KEPT})
    prepared = league.prepare()
    league.models = [league.validate(prepared, league.train(prepared, 1))[0] for _ in range(5)]
    return league


class Champions(RuleBasedStateMachine):
    """Beside the store it keeps its own account of who has reigned."""

    def __init__(self, league, scratch):
        super().__init__()
        self.league, self.home = league, Home(Path(mkdtemp(dir=scratch)) / "home")
        shutil.copytree(league.home.runs, self.home.runs)
        self.reigns, self.orphans, self.backup = [], set(), None

    @property
    def publisher(self):
        return Publisher(self.home, "mine", self.league.recipe, self.league.do)

    @property
    def file(self):
        return champions_file(self.home, "mine")

    @rule(model=st.integers(0, 4))
    def promote(self, model):
        validation = self.league.models[model]
        with suppress(Failure):
            forced = validation.decision.but(verdict="forced")
            self.publisher.promote("run", validation.but(decision=forced))
            self.orphans.discard(validation.candidate.id)
            if self.reigns[-1:] != [validation.candidate.id]:
                self.reigns.append(validation.candidate.id)
            self.backup = None

    @rule()
    def roll_back(self):
        with suppress(Failure):
            self.publisher.roll_back()
            self.reigns.pop()
            self.backup = None

    @rule()
    def gc(self):
        gc.collect_garbage(self.home)

    @rule(model=st.integers(0, 4))
    def promote_while_gc_looks(self, model):
        """Between gc's reading of the list and whatever it does next."""
        read, pending = gc.read_champions, [model]

        def read_then_promote(*arguments):
            champions = read(*arguments)
            if pending:
                self.promote(pending.pop())
            return champions

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(gc, "read_champions", read_then_promote)
            self.gc()

    @rule(how=st.sampled_from(sorted(DAMAGE)))
    def damage_the_list(self, how):
        if self.file.exists() and not self.backup:
            self.backup = (self.file.read_bytes(), self.reigns, set(self.orphans))
            DAMAGE[how](self.file)
            self.orphans |= self.owed()
            self.reigns = []

    @rule()
    def restore_the_list(self):
        if self.backup:
            content, self.reigns, self.orphans = self.backup
            self.file.write_bytes(content)
            self.backup = None

    @rule()
    def move_the_home(self):
        self.home = Home(self.home.root.rename(self.home.root.with_name(self.home.root.name + "x")))

    def owed(self):
        return {each for each in self.reigns[-1 - KEPT :] if self.weights(each).exists()}

    def weights(self, model_id):
        return champion_folder(self.home, "mine", model_id) / "model" / WEIGHTS

    @invariant()
    def no_champion_is_lost(self):
        trained = {
            each.candidate.id: each.candidate.folder / WEIGHTS for each in self.league.models
        }
        # One that gc rightly let go does not come back when a rollback brings it nearer the end.
        still_owed = getattr(self, "was_owed", set()) & set(self.reigns[-1 - KEPT :])
        for model_id in {*self.reigns[-1:], *still_owed, *self.orphans}:
            assert self.weights(model_id).read_bytes() == trained[model_id].read_bytes()
        self.was_owed = self.owed()


def test_a_champions_weights_are_never_lost(league, tmp_path):
    run_state_machine_as_test(
        lambda: Champions(league, tmp_path),
        settings=settings(max_examples=30, stateful_step_count=25),
    )


def test_gc_does_delete_those_that_the_list_lets_go(league, tmp_path):
    store = Champions(league, tmp_path)
    for model in range(4):
        store.promote(model)
    store.roll_back()
    store.gc()

    assert [store.weights(each.candidate.id).exists() for each in league.models[:4]] == [
        False, True, True, False,
    ]  # fmt: skip
