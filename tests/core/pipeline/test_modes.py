"""When a night is an increment, when it trains in full, and what the model's lineage then is."""

import shutil

import pandas as pd
import pytest

from sft_core.base.errors import BadInput, Failure
from sft_core.config.layers import merge
from sft_core.data.tables import read_rows
from sft_core.pipeline.plan import plan
from sft_core.pipeline.steps import train as train_step
from sft_core.store.champions import champion_folder
from sft_core.store.models import LEARNT
from tests.support.commands import QUICK
from tests.support.league import WEIGHTS, League
from tests.support.rows import graded, write_jsonl
from tests.support.tokenizers import real_template
from tests.support.verifiers import sums

SETTINGS = merge(QUICK, {"train": {"incremental": True}, "gate": {"tolerance": 0.1}})


class Nights(League):
    def __init__(self, folder, base, rows, **settings):
        self.rows, self.file = rows, folder / "rows.jsonl"
        own = dict(merge(SETTINGS, settings))
        data = own.pop("data") | {"path": str(self.file)}
        super().__init__(folder, base, data, **own)

    def prepare(self, **settings):
        write_jsonl(self.file, self.rows)
        return super().prepare(**settings)

    def add(self, questions=10, make=graded, **options):
        """Returns the mode of the night's last training."""
        self.rows = self.rows + make(questions, 1000 + len(self.rows))
        return self.nightly(**options)[-1]

    @property
    def folder(self):
        return champion_folder(self.home, self.track, self.champions.current.id)

    @property
    def learnt(self):
        return pd.read_parquet(self.folder / LEARNT)

    def places(self, side="train"):
        """Of the rows that are on that side tonight."""
        table = self.prepare()["balance"].folder / f"rows/{side}.parquet"
        return {row.row - 1: row.id for row in read_rows(table)}

    @property
    def plan(self):
        return plan(self.home, self.prepare().resolved)


@pytest.fixture
def start(tmp_path, model_folder):
    def start(rows=None, **settings):
        nights = Nights(tmp_path, model_folder(), rows or graded(200), **settings)
        [first] = nights.nightly()
        assert (first.mode, first.mode_because) == ("full", "there is no champion yet")
        return nights

    return start


def test_new_rows_are_an_increment_whose_card_tells_its_lineage(start):
    nights = start()
    before = set(nights.places().values())
    second, third = nights.add(), nights.add()
    first, middle, last = nights.champions.history
    card = (nights.folder / "model/README.md").read_text().partition("Lineage")[2]

    assert (second.mode, third.mode) == ("incremental", "incremental")
    assert set(nights.learnt.id) == (now := set(nights.places().values()))
    assert second.new_rows + third.new_rows == len(now - before)
    assert [each.id for each in last.increment.ancestors] == [first.id, middle.id]
    assert card.index(first.tag) < card.index(middle.tag) < card.index(last.tag)
    assert last.decision.tries == 2 and first.decision.tries == 1


def test_an_unchanged_night_and_one_with_only_held_out_rows_train_nothing(start):
    nights = start()
    nights.add()
    champion, trainings = nights.champions.current, set(nights.home.root.glob("outputs/train/*"))
    [unchanged] = nights.nightly()
    nights.rows.pop(min(nights.places("holdout")))
    [fewer] = nights.nightly(train={"replay": 1, "save_steps": 7}, data={"max_length": 900})

    assert unchanged.mode_because == fewer.mode_because == f"no row is new since {champion.tag}"
    assert nights.validation.decision.verdict == "unchanged"
    assert set(nights.home.root.glob("outputs/train/*")) == trainings


def delete(rows, place):
    del rows[place]


def relabel(rows, place):
    rows[place] = rows[place] | {"label": not rows[place]["label"]}


def contradict(rows, place):
    rows.append(rows[place] | {"label": not rows[place]["label"]})


def reword(rows, place):
    rows[place] = rows[place] | {"solution": "hello " + rows[place]["solution"]}


@pytest.mark.parametrize(
    ("change", "words"),
    [(delete, "deleted"), (relabel, "relabelled"), (contradict, "relabelled"), (reword, "deleted")],
)
@pytest.mark.parametrize("which", [min, max], ids=["of the full training", "of an increment"])
def test_no_model_that_saw_a_withdrawn_row_is_in_the_next_ones_lineage(start, change, words, which):
    nights = start(data={"max_rejected": 1})
    nights.add()
    place, identity = which(nights.places().items())
    seen = nights.learnt.set_index("id").loc[identity]
    change(nights.rows, place)
    [refused] = nights.nightly(full=0.6)
    promoted = nights.add()
    champion, learnt = nights.champions.current, nights.learnt

    assert refused.mode == promoted.mode == "full" and f"1 {words}" in promoted.mode_because
    assert champion.number == 3 and not champion.increment and not champion.lineage.start
    assert not ((learnt.id == identity) & (learnt.label == seen.label)).any()
    assert nights.add().mode == "incremental"


def test_a_learnt_row_that_a_named_set_now_asks_is_held_out(start, tmp_path):
    nights = start(
        validation={"sets": {"exam": str(write_jsonl(tmp_path / "exam.jsonl", graded(9, 500)))}}
    )
    place = min(nights.places())
    write_jsonl(tmp_path / "exam.jsonl", [*graded(9, 500), nights.rows[place]])

    assert nights.add().mode_because == "rows that the champion learnt have changed: 2 held out"


def test_a_corrected_response_is_not_added_on_top_of_the_wrong_one(start):
    def pairs(questions, first=0):
        return [
            {
                "prompt": f"{row['question']} {row['solution']}",
                "response": ("No.", "Yes.")[row["label"]],
            }
            for row in graded(questions, first)
        ]

    nights = start(pairs(200))
    nights.rows[min(nights.places())]["response"] += " I am sure."

    assert nights.add(make=pairs).mode_because.endswith(": 1 rewritten")


def test_a_row_that_drops_out_of_an_undersample_is_deleted_only_when_it_really_is(start):
    def wrong(questions, first):
        return [row for row in graded(questions, first) if not row["label"]]

    nights = start(graded(200) + wrong(60, 300))
    before = nights.places()
    thinned = nights.add(40, make=wrong)
    dropped = before.keys() - nights.places().keys()
    assert dropped and thinned.mode == "incremental"

    del nights.rows[min(dropped)]
    assert nights.nightly()[0].mode_because.endswith(": 1 deleted")


def test_junk_that_is_drawn_anew_is_not_deleted(start):
    nights = start(sums(200), data={"junk": 0.3})
    junk = set(nights.learnt.id[nights.learnt.is_junk])
    modes = [nights.add(20, make=sums).mode for _ in range(2)]

    assert junk - {
        row.id for row in read_rows(nights.prepare()["balance"].folder / "rows/train.parquet")
    }
    assert modes == ["incremental"] * 2


@pytest.mark.parametrize(
    ("settings", "because"),
    [
        ({"train": {"learning_rate": 0.5}}, "train.learning_rate changed from 0.01 to 0.5"),
        ({"lora": {"rank": 4}}, "lora.rank changed from 8 to 4"),
        ({"model": {"dtype": "bfloat16"}}, "model.dtype changed"),
        ({"data": {"prompt_template": "{{ solution }} {{ question }}"}}, "data.prompt_template"),
        ({"data": {"train_on": "all"}}, "data.train_on changed"),
        ({"data": {"max_rows": 150}}, "data.max_rows changed"),
    ],
)
def test_another_setting_trains_in_full(start, settings, because):
    mode = start().add(**settings)

    assert mode.mode == "full" and mode.mode_because.startswith(because)


def test_so_does_another_base_or_chat_template(start, model_folder, tmp_path):
    (template := tmp_path / "own.jinja").write_text("Hello. " + real_template("qwen2_5"))
    nights = start()
    based = nights.add(full=0.5, model={"name": str(model_folder(architecture="qwen2"))})
    worded = nights.add(model={"chat_template": str(template)})

    assert (based.mode, based.mode_because) == ("full", "the base model changed")
    assert worded.mode_because == "the chat template or the tokenizer changed"


def test_so_do_many_new_rows_and_many_increments_in_a_row(start):
    nights = start(train={"max_increments": 2})
    many = nights.add(100)
    modes = [nights.add() for _ in range(4)]

    assert many.mode == "full" and "of the rows are new" in many.mode_because
    assert [each.mode for each in modes] == ["incremental", "incremental", "full", "incremental"]
    assert "train.max_increments" in modes[2].mode_because


def test_so_does_the_night_after_a_rollback(start):
    nights = start()
    nights.add()
    nights.publisher.roll_back()
    [mode] = nights.nightly()

    assert mode.mode == "full" and "rollback" in mode.mode_because
    assert nights.champions.current.number == 3 and nights.add().mode == "incremental"


def test_an_increment_on_a_champion_that_is_rolled_back_meanwhile_falls_back(start):
    nights = start()
    nights.add()
    nights.before_scoring = nights.publisher.roll_back
    mode = nights.add()

    assert "someone withdrew the model that this one went on from" in mode.mode_because
    assert nights.validation.decision.promoted and not nights.champions.current.increment


def test_a_champion_with_no_list_of_what_it_learnt_is_not_continued(tmp_path, model_folder):
    nights = Nights(tmp_path, model_folder(), graded(200))
    nights.night(0.9, train={"incremental": False})

    assert "earlier release" in nights.add().mode_because


def test_turning_it_on_continues_the_champion_unless_that_continues_another(start):
    nights = start()
    nights.add(train={"incremental": False})
    added = nights.add()
    nights.add(train={"incremental": False, "init_from": "champion"})

    assert added.mode == "incremental" and "train.init_from" in nights.add().mode_because


@pytest.mark.parametrize("settings", [{}, {"gate": {"min": {"accuracy": 0.88}}}])
def test_a_refused_increment_is_followed_by_a_full_training(start, settings):
    nights = start(**settings)
    nights.rows += graded(10, 1000)
    first, second = nights.nightly(increment=0.86 if settings else 0.6)

    assert (first.mode, second.mode) == ("incremental", "full")
    assert second.mode_because.startswith("the gate refused the increment: ")
    assert nights.champions.current.number == 2 and not nights.champions.current.lineage.start
    assert "97.5% lower bound" in nights.champions.current.decision.reason


@pytest.mark.parametrize("gate", [{"min_groups": 1000}, {"tolerance": 0.001}])
def test_but_not_one_that_lacks_only_groups_whose_rows_are_still_new_the_next_night(start, gate):
    nights = start()
    refused = nights.add(gate=gate)
    assert (refused.mode, nights.validation.decision.verdict) == ("incremental", "inconclusive")

    before = set(nights.places().values())
    promoted = nights.add()
    assert promoted.new_rows == refused.new_rows + len(set(nights.places().values()) - before)


def test_a_damaged_champion_is_not_trained_from_and_a_lost_training_is_done_again(start):
    nights = start()
    nights.add()
    shutil.rmtree(nights.home.root / "outputs/train")
    assert "no longer in the store" in nights.nightly()[0].mode_because

    (nights.folder / "model" / WEIGHTS).write_text("[1, 0]")
    with pytest.raises(Failure, match="is damaged"):
        nights.add()


def test_the_plan_tells_the_mode_and_the_cost_before_the_rows_are_read_and_stores_nothing(start):
    nights = start()
    assert nights.plan.cost.tokens == 0

    nights.rows += graded(10, 1000)
    stored, planned = set(nights.home.root.glob("outputs/*/*")), nights.plan
    assert set(nights.home.root.glob("outputs/*/*")) == stored
    [train] = (step for step in planned.steps if step.name == "train")
    [mode] = nights.nightly()
    assert train.reasons == (f"An incremental training, as {mode.mode_because}",)
    assert planned.cost.full_tokens == mode.full_tokens > 3 * planned.cost.tokens > 0


def test_the_plan_goes_on_to_the_fallback_of_an_increment_that_is_refused(start):
    nights = start()
    nights.rows += graded(10, 1000)
    nights._accuracies[True], steps = 0.6, nights.prepare()
    nights.validate(steps, steps["train"])
    cost = nights.plan.cost

    assert (cost.mode, cost.tokens) == ("full", cost.full_tokens) and "refused" in cost.mode_because
    nights.nightly(full=0.6)
    assert [step.status for step in nights.plan.steps[-3:]] == ["cached", "cached", "skipped"]


def test_the_plan_of_any_recipe_has_a_cost_unless_that_would_take_long(start, monkeypatch):
    nights = start()
    nights.rows += graded(10, 1000)
    resolved = nights.prepare(train={"incremental": False}).resolved
    cost = plan(nights.home, resolved).cost
    monkeypatch.setattr(train_step, "_BYTES_TO_REHEARSE", 100)

    assert (cost.mode, cost.tokens) == ("full", nights.plan.cost.full_tokens)
    assert plan(nights.home, resolved).cost is None and cost.minutes is None
    assert cost.but(tokens=90_000, tokens_per_second=100).minutes == 15


@pytest.mark.parametrize(
    ("train", "message"),
    [({"init_from": "champion"}, "cannot have a train.init_from"), ({"patience": 2}, "keep_best")],
)
def test_settings_that_cannot_go_together_are_refused(tmp_path, model_folder, train, message):
    with pytest.raises(BadInput, match=message):
        Nights(tmp_path, model_folder(), graded(9), train=train).prepare()
