"""A calibration goes wherever its model goes, and follows the recipe's settings."""

import json
import shutil

import pytest

import sft
from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request
from sft_core.pipeline.steps.validate import score_and_decide
from sft_core.serving.locate import Locator
from sft_core.serving.service import ModelService
from sft_core.store.champions import champion_folder, champions_file, read_champions
from sft_core.store.trust import TRUST_FILE, Trust
from tests.support.league import League
from tests.support.rows import graded, write_jsonl
from tests.support.verifiers import sums, unlabelled

ASKED = unlabelled(sums(10, start=900))
SETTINGS = {"prior": 0.1, "precision": 0.5}


def fields(predictions):
    return [float(each[name]) for each in predictions for name in ("calibrated", "accept")]


def like(predictions):
    return pytest.approx(fields(predictions), abs=1e-3)


@pytest.mark.parametrize("merge", [False, True])
def test_a_champion_its_run_and_its_export_give_the_same_fields(new_stable, tmp_path, merge):
    stable = new_stable(sums(150), validation=SETTINGS, publish={"merge": merge})
    run = stable.validate(steps=100)
    export = shutil.copytree(stable.promote(run=run).folder, tmp_path / "export")
    found = sft.predict(stable.file, ASKED)

    assert [each["accept"] for each in found] == [True, False] * 10
    assert all((each["calibrated"] > 0.5) == each["accept"] for each in found)
    assert fields(found) == like(sft.predict(stable.file, ASKED, run=run))
    assert fields(found) == like(sft.predict(export, ASKED))
    assert "For a precision of 0.5 where 10.0% of" in (export / "README.md").read_text().replace(
        "\\", ""
    )

    Trust.load(export / TRUST_FILE).but(model="another").save(export / TRUST_FILE)
    with pytest.raises(BadInput, match=r"trust\.json .* is another model's"):
        sft.load(export)


def forget_trust(home):
    """As an earlier release stored its champions."""
    stored = json.loads((file := champions_file(home, "mine")).read_text())
    for champion in stored["history"]:
        del champion["trust"]
        (champion_folder(home, "mine", champion["id"]) / "model" / TRUST_FILE).unlink()
    file.write_text(json.dumps(stored))


def test_sft_eval_calibrates_a_champion_that_has_none_and_a_server_follows(new_stable):
    stable = new_stable(sums(60))
    stable.promote(steps=20)
    expected = like(sft.predict(stable.file, ASKED))
    forget_trust(stable.home)
    with ModelService(Locator(Request(recipe=str(stable.file))), "server") as service:
        service.load()
        asked = list(service.served.reader.of_records(ASKED))
        before = service.submit(asked).result()
        sft.evaluate(stable.file)
        service.follow()
        after = service.submit(asked).result()
    sft.evaluate(stable.file, overrides={"validation.prior": 0.01})

    assert "calibrated" not in before[0] and [it["score"] for it in before] == [
        it["score"] for it in after
    ]
    assert fields(after) == expected == fields(sft.predict(stable.file, ASKED))


@pytest.fixture
def league(tmp_path, model_folder):
    rows = [row for at, row in enumerate(graded(600)) if not (row["label"] and at % 8)]
    return League(tmp_path, model_folder(), write_jsonl(tmp_path / "rows.jsonl", rows))


def stored_trust(league):
    champion = league.champions.current
    folder = champion_folder(league.home, league.track, champion.id)
    assert Trust.at(folder / "model" / TRUST_FILE) == champion.trust
    return champion.trust


def test_the_prior_is_that_of_the_held_out_rows_before_they_are_balanced(league):
    metrics = league.night(0.9, data={"balance": "both"}).metrics

    assert league.found.held_out.ours.label.mean() == 0.5
    assert metrics["prior"] == pytest.approx(0.2, abs=0.03)


def test_a_champion_without_one_gets_it_when_a_candidate_loses_to_it(league):
    expected = league.night(0.9).candidate.trust
    forget_trust(league.home)

    assert league.night(0.6).decision.verdict == "worse"
    assert stored_trust(league) == expected


def test_an_unchanged_champion_is_scored_only_for_new_settings(league):
    trained = league.train(prepared := league.prepare(), 0.9)
    league.publish(league.validate(prepared, trained)[0])
    first, asked = stored_trust(league), []

    def night(**validation):
        steps = league.prepare(validation=validation)

        def do(work):
            asked.append((output := steps.do(work)).cached)
            return output

        found, _ = score_and_decide(steps, do, steps["grade"], steps["balance"], trained)
        league.publish(found)
        return found

    assert night().champions_trust is None and not asked
    assert (
        night(**SETTINGS).metrics["accept_recall"] == stored_trust(league).metrics["accept_recall"]
    )
    assert asked and all(asked) and stored_trust(league).calibration.precision == 0.5
    assert "accept_recall" not in night().metrics and stored_trust(league) == first
    assert len(league.champions.history) == 1


def test_a_repository_gets_the_new_calibration_in_one_commit(new_stable, own_hub):
    publish = {"repo_id": "owner/model"}
    new_stable(sums(60), publish=publish).promote(steps=20)
    stable = new_stable(sums(60), publish=publish, validation=SETTINGS)
    repository = own_hub.model("owner/model")
    commits = len(repository.commits)
    stable.validate(steps=1)
    for _ in range(2):
        stable.publisher.renew(stable.validation.champions_trust, upload=True)
    champion = read_champions(stable.home, "mine").current

    assert len(repository.commits) == commits + 1 and champion.published.commit == repository.sha()
    assert Trust.model_validate_json(repository.commits[-1][TRUST_FILE]).settings == (0.1, 0.5)
    assert b"precision of 0" in repository.commits[-1]["README.md"]
