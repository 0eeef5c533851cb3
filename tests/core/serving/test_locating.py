"""Which model is loaded, from where, and what keeps it there."""

import errno
import json
import os
import shutil
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save

import sft
from sft_core.config.recipe import Request
from sft_core.host import devices as devices_module
from sft_core.host import hardware
from sft_core.host.devices import this_host
from sft_core.serving import service
from sft_core.serving.locate import Locator
from sft_core.serving.service import ModelService
from sft_core.store.gc import collect_garbage
from tests.release.releases import FIRST
from tests.support.engines import ChildInProcess
from tests.support.verifiers import worded

ROW = {"question": "Which?", "solution": "good"}
PROMPTS = {"prompt_template": "Q: {{ question }}\nA: {{ solution }}", "responses": ["bad", "good"]}


def answer(source, *arguments, **options):
    with sft.load(source, *arguments, **options) as verifier:
        return verifier.tag, pytest.approx(verifier.predict([ROW])[0]["score"], abs=1e-5)


def score(source, *arguments, **options):
    return answer(source, *arguments, **options)[1].expected


def test_a_tag_a_run_and_the_champion_each_give_their_own_model(new_stable):
    stable = new_stable()
    first = stable.promote()
    then, second, run = score(stable.file), stable.promote(), stable.validate()
    now, refused = score(stable.file), score(stable.file, run=run[:8])

    assert len({round(each, 3) for each in (then, now, refused)}) == 3
    assert answer(stable.file, first.tag) == answer(stable.file, "v1") == (first.tag, then)
    assert answer(stable.file, run=run) == (f"run-{run[:8]}", refused)
    stable.publisher.roll_back()
    assert answer(stable.file) == (first.tag, then)
    assert answer(stable.file, second.tag) == (second.tag, now)  # A job may have pinned it.
    for options, message in (
        ({"tag": "v9"}, f"no model with the tag 'v9'. Its tags are '{first.tag}'"),
        ({"tag": "v1", "run": run}, "Give one of them"),
        ({"recipe": "chat"}, "no second recipe"),
        ({"devices": ["cuda:0"]}, "numbers of GPUs"),
    ):
        with pytest.raises(sft.BadInput, match=message):
            sft.load(stable.file, **options)


@pytest.mark.parametrize("merge", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_published_model_loads_where_there_is_no_home(
    new_stable, own_hub, tmp_path, monkeypatch, merge
):
    stable = new_stable(data=PROMPTS, publish={"repo_id": "owner/verifier", "merge": merge})
    first = stable.promote()
    then, second = score(stable.file), stable.promote()
    now = score(stable.file)
    folder = shutil.copytree(second.folder, tmp_path / "a copy")
    shutil.rmtree(stable.home.root)
    stable.file.unlink()

    assert answer("owner/verifier") == answer(folder) == (second.tag[3:], now)
    assert answer("owner/verifier", first.tag) == (first.tag, then)
    assert not stable.home.root.exists()
    with pytest.raises(sft.BadInput, match="no such branch, tag or commit"):
        sft.load("owner/verifier", "v9")


def test_an_export_finds_its_moved_base_and_refuses_another(new_stable, model_folder, tmp_path):
    stable = new_stable(base=shutil.copytree(model_folder(), tmp_path / "base"))
    folder, expected = stable.promote().folder, score(stable.file)
    moved = (tmp_path / "base").rename(tmp_path / "moved")

    assert answer(folder, model=moved)[1] == expected
    with pytest.raises(sft.BadInput, match="not on this machine"):
        sft.load(folder)
    with pytest.raises(sft.BadInput, match="not the model that was validated"):
        sft.load(folder, model=model_folder("qwen2_5", "qwen2"))
    with pytest.raises(sft.BadInput, match=r"not a folder with a sft\.json"):
        sft.load(moved)


def test_an_export_cannot_turn_on_its_own_code_and_may_have_later_settings(new_stable):
    folder = new_stable().promote().folder
    marker = json.loads((folder / "sft.json").read_text())
    marker["recipe"]["model"] |= {"trust_remote_code": True, "hub_kernels": True}
    marker["recipe"]["data"]["later"] = 1
    (folder / "sft.json").write_text(json.dumps(marker))
    with ModelService(Locator(Request(recipe=str(folder))), "library") as found:
        runtime = found.served.load.spec.runtime

    assert (runtime.trust_remote_code, runtime.hub_kernels) == (False, False)
    for text, message in (("[1]", "is damaged"), ('{"format": 2}', "newer sft")):
        (folder / "sft.json").write_text(text)
        with pytest.raises(sft.Failure, match=message):
            sft.load(folder)


def test_an_export_of_the_first_release_loads_with_its_recipe(in_process, tmp_path, monkeypatch):
    project, said = FIRST.unpack(tmp_path), FIRST.said
    history = json.loads((project / "home/champions/verifier/champions.json").read_text())[
        "history"
    ]
    folder = project / "home/champions/verifier" / history[-1]["id"] / "model"
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "nowhere"))

    with pytest.raises(sft.BadInput, match="Name the recipe that trained it"):
        sft.load(folder)
    with sft.load(folder, recipe=project / "verifier.yaml") as verifier:
        found = verifier.predict(project / "asked.jsonl")
    expected = [each.get("log_odds") for each in said["predict"]]
    assert [each.get("log_odds") for each in found] == pytest.approx(expected, abs=1e-4)

    (folder / "README.md").write_text("prompt = row['prompt']")  # As for ready-made prompts.
    with sft.load(folder, recipe=project / "verifier.yaml") as verifier:
        assert "ready-made prompts" in verifier.predict([ROW])[0]["rejected"]


@pytest.mark.parametrize("by", ["champion", "tag", "folder", "run"])
def test_gc_leaves_a_model_that_is_in_use_and_takes_it_afterwards(new_stable, monkeypatch, by):
    monkeypatch.setattr("sft_core.store.gc._UNCLAIMED_SECONDS", -1)
    stable = new_stable(keep={"champions": 1, "runs": 1})
    first = stable.promote()
    folder = stable.validation.candidate.folder if by == "run" else first.folder
    options = {"tag": {"tag": first.tag}, "run": {"run": first.run}}.get(by, {})
    with sft.load(folder if by == "folder" else stable.file, **options) as verifier:
        stable.promote(), stable.promote()
        collect_garbage(stable.home)
        spec = verifier._service.served.load.spec
        assert all(path.exists() for path in (folder, spec.weights, spec.tokenizer))

    collect_garbage(stable.home)
    assert not folder.exists()
    with pytest.raises(sft.BadInput, match="deleted by `sft gc`"):
        sft.load(stable.file, first.tag)


@pytest.mark.parametrize(
    ("use", "devices", "rank", "expected"),
    [
        ("library", None, None, ["4"]),
        ("library", None, "2", ["6"]),
        ("library", [5, 7], "2", ["5", "7"]),
        ("server", None, None, ["4", "5", "6", "7"]),
        ("server", [7], None, ["7"]),
        ("command", None, None, ["4", "5", "6", "7"]),
    ],
)
def test_each_use_takes_its_own_gpus(new_stable, monkeypatch, use, devices, rank, expected):
    stable = new_stable(worded(8))
    stable.promote()
    cards = tuple(hardware.Gpu(index, f"GPU-{index}", 80 << 30, 9.0) for index in range(4, 8))
    for module in (hardware, devices_module, service):
        monkeypatch.setattr(module, "gpus", lambda: cards)
    monkeypatch.setattr(ChildInProcess, "result", lambda _: None)
    monkeypatch.setenv("LOCAL_RANK", rank or "")
    node = this_host(stable.recipe.train)

    with ModelService(Locator(Request(recipe=str(stable.file))), use, devices) as model:
        model.load()
        children = [each._child for each in model._replicas.members]
        locked = [str(slot) for slot in node.slots if stable.home.is_locked(node.lock(slot))]
    assert [each.environment["CUDA_VISIBLE_DEVICES"] for each in children] == expected
    assert locked == ([] if use == "library" else expected)
    assert model.served.load.reserves_memory == (use != "command")


@pytest.mark.timeout(120)
def test_a_loaded_model_does_not_keep_a_run_from_fetching_its_base_again(new_stable):
    stable = new_stable()
    stable.promote()
    with sft.load(stable.file) as verifier:
        (verifier._service.served.load.spec.weights / "config.json").unlink()

        assert answer(stable.file)[1] == verifier.predict([ROW])[0]["score"]


def other_weights(file):
    return save({name: -each for name, each in load_file(file).items()}, {"format": "pt"})


def restart(verifier):
    verifier._service._replicas.members[0].stop()


def test_a_base_that_is_overwritten_gives_an_error_and_no_other_scores(
    new_stable, model_folder, tmp_path
):
    stable = new_stable(base=shutil.copytree(model_folder(), tmp_path / "base"))
    stable.promote()
    file = tmp_path / "base/model.safetensors"
    original, other = file.read_bytes(), other_weights(file)
    with sft.load(stable.file) as verifier:
        expected = verifier.reward(["Which?"], ["good"])
        file.touch()
        assert verifier.reward(["Which?"], ["good"]) == expected
        file.write_bytes(other)
        for _ in ("running", "started again"):
            with pytest.raises(sft.Failure, match=r"model\.safetensors has changed since v1-"):
                verifier.reward(["Which?"], ["good"])
            restart(verifier)
        file.write_bytes(original)
        assert verifier.reward(["Which?"], ["good"]) == expected
    file.write_bytes(other)
    with pytest.raises(sft.Failure, match="has been changed"):
        sft.load(stable.file)


def test_an_export_that_is_replaced_is_not_taken_up_under_the_old_tag(new_stable, tmp_path):
    stable = new_stable()
    folder = shutil.copytree(stable.promote().folder, tmp_path / "live")
    with sft.load(folder) as verifier:
        expected = verifier.predict([ROW])
        folder.rename(tmp_path / "old")
        shutil.copytree(stable.promote().folder, folder)
        assert verifier.predict([ROW]) == expected
        restart(verifier)
        with pytest.raises(sft.Failure, match="has changed since"):
            verifier.predict([ROW])


@pytest.mark.slow
def test_a_merged_export_with_other_weights_than_its_own_is_refused(new_stable, own_hub, tmp_path):
    new_stable(publish={"repo_id": "owner/verifier", "merge": True}).promote()
    folder = shutil.copytree(snapshot_download("owner/verifier"), tmp_path / "copy")
    score(folder)
    (folder / "model.safetensors").write_bytes(other_weights(folder / "model.safetensors"))

    with pytest.raises(sft.BadInput, match="are not those of"):
        sft.load(folder)


@pytest.mark.parametrize("by", ["folder", "recipe"])
def test_a_home_that_cannot_be_written_to_is_only_read(new_stable, monkeypatch, by):
    stable = new_stable()
    folder, expected = stable.promote().folder, score(stable.file)
    shutil.rmtree(stable.home.root / "outputs/weights")
    before, real = set(stable.home.root.rglob("*")), Path.open

    def read_only(path, mode="r", *arguments, **options):  # No file's mode would stop root.
        if path.is_relative_to(stable.home.root) and set(mode) & set("wa+"):
            raise OSError(errno.EROFS, os.strerror(errno.EROFS))
        return real(path, mode, *arguments, **options)

    monkeypatch.setattr(Path, "open", read_only)
    [found] = sft.predict(folder if by == "folder" else stable.file, [ROW])

    assert found["score"] == pytest.approx(expected) and set(stable.home.root.rglob("*")) == before


def test_a_server_whose_model_is_broken_goes_on_with_the_next_champion(new_stable, monkeypatch):
    monkeypatch.setattr(service, "_SECONDS_BETWEEN_STARTS", 0)
    stable = new_stable()
    file = stable.promote().folder / "adapter_model.safetensors"
    with ModelService(Locator(Request(recipe=str(stable.file))), "server") as server:
        server.load()
        run = stable.validate()
        file.write_bytes(other_weights(file))
        assert "has changed" in str(
            server.submit([*server.served.reader.of_records([ROW])]).exception()
        )
        with pytest.raises(sft.Failure, match="has changed"):
            server.follow()
        tag = stable.promote(run=run).tag
        server.follow()

        assert (server.served.tag, server.fault) == (tag, None)
