"""What a repository holds as champions come and go, with the real Hub client."""

import pytest

import sft
from sft_core.base.errors import BadInput
from tests.support.league import WEIGHTS, League
from tests.support.rows import graded, write_jsonl

REPO = "owner/model"


@pytest.fixture
def league(tmp_path, model_folder, own_hub, monkeypatch):
    league = League(tmp_path, model_folder(), write_jsonl(tmp_path / "a.jsonl", graded(200)))
    monkeypatch.setenv("SFT_HOME", str(league.home.root))
    return league


def published(league, accuracy, by_hand=False, **publish):
    """The weights of a night's model, which are too made-up for the check of an export."""
    prepared = league.prepare(name=league.track, publish={"repo_id": REPO, **publish})
    validation, _ = league.validate(prepared, league.train(prepared, accuracy))
    assert validation.decision.promoted
    decision = validation.decision.but(verdict="forced") if by_hand else validation.decision
    release = league.publisher.promote("run", validation.but(witnesses=None, decision=decision))
    return (release.folder / WEIGHTS).read_bytes()


def test_a_rollback_restores_the_model_on_the_hub_in_one_commit_or_changes_nothing(
    league, own_hub, tmp_path
):
    good, withdrawn = published(league, 0.7), published(league, 0.9)
    repo, champions = own_hub.model(REPO), league.champions
    commits, tags = len(repo.commits), dict(repo.tags)
    own_hub.faults["commit"] = [401]
    with pytest.raises(sft.Failure, match="HF_TOKEN"):
        sft.rollback(tmp_path / "mine.yaml")
    assert (repo.files[WEIGHTS], league.champions) == (withdrawn, champions)

    release = sft.rollback(tmp_path / "mine.yaml")

    assert repo.files[WEIGHTS] == good != withdrawn
    assert (len(repo.commits), repo.tags) == (commits + 1, tags)
    assert release.tag == league.champions.current.tag == champions.history[0].tag
    assert release.published.commit == repo.sha()


def test_another_recipes_champion_is_replaced_only_by_hand(league, own_hub):
    better = published(league, 0.9)
    league.track = "copy"
    with pytest.raises(BadInput, match=r"the champion of mine.*sft promote RUN --repo-id"):
        published(league, 0.7)
    assert own_hub.model(REPO).files[WEIGHTS] == better and not league.champions.current

    published(league, 0.7, by_hand=True)
    assert published(league, 0.8) == own_hub.model(REPO).files[WEIGHTS]


def test_a_recipe_that_has_turned_private_uploads_nothing_to_its_public_repository(league, own_hub):
    public = published(league, 0.7, private=False)
    with pytest.raises(BadInput, match="is public"):
        published(league, 0.9)

    assert own_hub.model(REPO).files[WEIGHTS] == public


def test_a_file_that_was_left_in_the_champions_folder_is_not_uploaded(league, own_hub, tmp_path):
    published(league, 0.7)
    uploaded = set(own_hub.model(REPO).files)
    [folder] = league.home.champions("mine").glob("*/model")
    (folder / "customers.jsonl").write_text("{}")
    published(league, 0.9)
    sft.rollback(tmp_path / "mine.yaml")

    assert set(own_hub.model(REPO).files) == uploaded > {WEIGHTS, "README.md", "sft.json"}
