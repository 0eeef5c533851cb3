"""Publishing with the real client: whose repository it is, what is kept, and what is refused."""

import json
import os
import shutil

import numpy as np
import pytest
from huggingface_hub import ModelCard
from transformers import AutoModelForCausalLM

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.config.settings import PublishSettings
from sft_core.evaluation.validation import Validation
from sft_core.release import hub as release
from sft_core.release.export import export
from sft_core.release.publish import Publisher
from sft_core.store.home import Home
from sft_core.store.outputs import UNBUILT
from sft_core.store.runs import Decision
from tests.support.faults import FOR_GOOD, Page, Refusal
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl

REPO, WEIGHTS = "owner/model", os.urandom(200_000)


@pytest.fixture
def upload(own_hub, tmp_path):
    def upload(model="one", repo_id=REPO, private=True, license=None):
        marker = json.dumps({"model": model}).encode()
        files = {"README.md": b"Ours.", "sft.json": marker, "model.safetensors": WEIGHTS}
        repository = release.open_repository(Home(tmp_path), repo_id, private, license)
        return repository.commit_holding(model, False, None) or release.upload(
            Home(tmp_path), repository, files, model, "Promote"
        )

    return upload


@pytest.mark.parametrize(
    ("route", "fault", "cause"),
    [
        (
            "create",
            Refusal(409, "Cannot create repo: another conflicting operation is in progress"),
            "409",
        ),
        ("validate", Page(504), "HTTP 504"),
        ("write_token", 429, "HTTP 429"),
        ("put_xorb", Page(503), "HTTP 503"),
        ("commit", 412, "HTTP 412"),
        ("commit", "lost", "disconnected"),
    ],
)
def test_an_upload_that_fails_is_worth_a_retry_which_leaves_one_commit(
    own_hub, upload, route, fault, cause
):
    own_hub.faults[route] = [fault] * FOR_GOOD
    with pytest.raises(Unavailable, match=cause):
        upload()
    own_hub.faults.clear()
    upload()

    assert [files.get("model.safetensors") for files in own_hub.model(REPO).commits] == [
        None,
        WEIGHTS,
    ]
    assert own_hub.asked["shard"]


def test_the_request_for_which_xet_has_no_timeout_is_given_up(own_hub, upload, monkeypatch):
    monkeypatch.setattr("sft_core.remote.policy.long_timeout", lambda: 0.5)
    own_hub.faults["shard"] = ["stalled"]
    with pytest.raises(Unavailable, match="stood still"):
        upload()
    monkeypatch.setattr("sft_core.remote.policy.long_timeout", lambda: 600)

    assert upload() == own_hub.model(REPO).sha()


@pytest.mark.parametrize(
    ("route", "fault", "words"),
    [
        ("write_token", Refusal(403, "Private storage limit reached"), "limit reached.*history"),
        ("put_xorb", 403, "HTTP 403.*HF_TOKEN"),
        ("validate", Page(403), "HTTP 403"),
        ("commit", Refusal(400, "The file is too large"), "HTTP 400: The file is too large"),
    ],
)
def test_a_refusal_is_explained_with_the_hubs_reason(own_hub, upload, route, fault, words):
    own_hub.faults[route] = [fault] * FOR_GOOD

    with pytest.raises(Failure, match=words) as raised:
        upload()
    assert not isinstance(raised.value, Unavailable)


def test_a_card_that_the_hub_refuses_is_explained(own_hub, tmp_path):
    repository = release.open_repository(Home(tmp_path), REPO, True)
    files = {"README.md": b"---\nlicense: mine\n---\n"}

    with pytest.raises(Failure, match=r'HTTP 400: "license" must be one of'):
        release.upload(Home(tmp_path), repository, files, "one", "Promote")


def test_a_bad_name_or_licence_is_refused_on_opening_the_repository(own_hub, upload):
    with pytest.raises(BadInput, match=r"publish\.repo_id: Cannot have --"):
        upload(repo_id="o/a--b")
    with pytest.raises(BadInput, match=r"publish\.license: the Hub refuses 'mine'"):
        upload(license="mine")


@pytest.mark.parametrize(
    "theirs",
    [{"model.onnx": b""}, {"config.json": b"{}"}, {"sft.json": b"[1]"}, {"sft.json": b"text"}],
)
def test_someone_elses_repository_is_left_alone_whatever_it_holds(own_hub, upload, theirs):
    repo = own_hub.put("models", REPO, {"README.md": b"Theirs."} | theirs)

    with pytest.raises(BadInput, match=f"not published from .*{min(theirs)}"):
        upload(private=False)
    assert len(repo.commits) == 2


def test_a_private_model_goes_to_a_public_repository_only_if_we_published_there(own_hub, upload):
    repo = own_hub.put("models", REPO, {".gitattributes": b"", "README.md": b"---\n: [\n---\n"})
    with pytest.raises(BadInput, match="is public"):
        upload()
    repo.private = True
    upload()
    repo.private = False

    assert upload("two") == repo.sha() and len(repo.commits) == 4


@pytest.fixture
def trained(home, model_folder, tmp_path):
    """A full fine-tune, as the train step leaves it."""
    data = write_jsonl(tmp_path / "rows.jsonl", graded(40))
    recipe = recipe_of("cot-verify", model_folder(), data, data={"holdout": 0.3}, lora={"rank": 0})
    base = Prepared(home, recipe, weights=True).base
    folder = shutil.copytree(model_folder(), tmp_path / "trained/model")
    np.save(folder.parent / "groups.npy", np.array([], np.uint64))
    return base.but(id="a" * 32, trained=UNBUILT.but(path=folder))


def test_a_promotion_keeps_what_was_set_on_the_hub_and_a_recipe_can_set_the_licence(
    own_hub, trained, tmp_path
):
    home, figures = Home(tmp_path / "home"), {"metrics": {"loss": 1}, "reference": {"loss": 2}}
    decision = Decision(
        promoted=True, verdict="forced", reason="", metric="loss_per_byte", groups=1
    )
    validation = Validation(candidate=trained, against=None, decision=decision, **figures)
    theirs = {"license": "other", "license_name": "ours", "extra_gated_prompt": "Who are you?"}
    old = theirs | {"tags": ["lora", "math"], "base_model": "earlier/base"}
    repo = own_hub.put("models", REPO, {"README.md": f"---\n{json.dumps(old)}\n---\n".encode()})

    def published(**settings):
        recipe = trained.recipe.but(
            publish=PublishSettings(repo_id=REPO, private=False, **settings)
        )
        Publisher(home, "line", recipe, lambda work: work.do(home)).promote("run", validation)
        return ModelCard(repo.files["README.md"].decode()).data.to_dict()

    kept, chosen = published(), published(license="mit")

    assert theirs.items() <= kept.items() and "base_model" not in kept
    assert kept["tags"] == ["sft", "trl", "math"]
    assert chosen.pop("license") == "mit" and chosen.keys() == kept.keys() - {
        "license",
        "license_name",
    }
    assert published(license="mit") and list(repo.tags.values()) == [3] == [len(repo.commits) - 1]


def test_an_export_names_only_the_code_that_it_holds(trained, tmp_path):
    config = json.loads((trained.folder / "config.json").read_text())
    there = {"AutoModel": "kept.Model", "AutoModelForMaskedLM": "other/repo--their.Model"}
    missing = {"AutoConfig": "gone.Config", "AutoModelForCausalLM": "gone.Model"}
    (trained.folder / "config.json").write_text(json.dumps(config | {"auto_map": there | missing}))
    (trained.folder / "kept.py").touch()
    export(tmp_path / "export", trained)
    loaded = AutoModelForCausalLM.from_pretrained(tmp_path / "export/model", trust_remote_code=True)

    assert loaded.config.auto_map == there


def test_an_upload_deletes_an_earlier_models_files_and_none_that_someone_added(own_hub, upload):
    earlier = ["adapter_config.json", "adapter_model.safetensors", "chat_template.jinja"]
    earlier += ["model-00001-of-00002.safetensors", "model.safetensors.index.json"]
    added = ["model-q4.gguf", "onnx/config.json", "probe.safetensors", "eval_config.json"]
    upload()
    own_hub.put("models", REPO, own_hub.model(REPO).files | dict.fromkeys(earlier + added, b"x"))
    upload("two")

    assert [name for name in earlier + added if name in own_hub.model(REPO).files] == added
