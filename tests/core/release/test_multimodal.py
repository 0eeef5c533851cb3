"""Publishing a model with a tower. The lab trains as the releases did, under a text-only class."""

import json
import re
import shutil
from contextlib import nullcontext

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

import sft
from sft_core.base.errors import Failure
from sft_core.config.recipe import resolve
from sft_core.inference.engine import Engine
from sft_core.model.spec import ModelSpec, Numerics, numerics_for, runtime_for
from sft_core.pipeline.plan import plan
from sft_core.release import export
from sft_core.release.publish import Publisher
from sft_core.store.champions import read_champions
from tests.support.engines import children_in_process
from tests.support.lab import Lab
from tests.support.rows import graded
from tests.support.sweep import PROCESSOR, as_a_stranger, save_base

REPO, IDS = "owner/model", torch.arange(1, 30)[None]
ROW = {"question": "Question 1", "solution": "The answer 1 is good"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_base("qwen3_5", tmp_path_factory.mktemp("qwen3_5"))


@pytest.fixture(scope="module")
def lab(tmp_path_factory, base):
    with Lab(tmp_path_factory.mktemp("lab"), base, graded(30), train={"max_steps": 2}) as lab:
        lab.run(promote=True)
        [lab.stored] = lab.home.champions("mine").glob("*/model")
        text_only = PeftModel.from_pretrained(
            AutoModelForCausalLM.from_pretrained(base), lab.stored
        )
        lab.expected = text_only(IDS).logits
        yield lab


def publish(lab, **settings):
    resolved = resolve(lab.request(publish=settings))
    publisher = Publisher(lab.home, resolved.track, resolved.recipe, lambda w: w.do(lab.home))
    forced = lab.validation.decision.but(promoted=True, verdict="forced")
    return publisher.promote("run", lab.validation.but(decision=forced))


def downloaded(hub, folder):
    folder.mkdir()
    for name, content in hub.model(REPO).files.items():
        (folder / name).write_bytes(content)
    return folder


def test_a_released_adapter_does_not_fit_the_bases_class_as_it_is_stored(lab, base):
    with pytest.raises(RuntimeError, match="missing adapter keys"):
        as_a_stranger(base, lab.stored)


def test_without_a_repository_it_is_saved_beside_the_stored_one_in_the_right_form(lab, base):
    release = publish(lab)

    assert release.folder == lab.stored.with_name("adapter") and not release.changed
    torch.testing.assert_close(as_a_stranger(base, release.folder)(IDS).logits, lab.expected)
    assert (as_a_stranger(base)(IDS).logits - lab.expected).abs().max() > 1e-2


def test_a_repository_that_holds_the_old_form_gets_the_new_one_once(lab, base, own_hub, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(export.Form, "renamed", None)
        with pytest.raises(Failure, match="does not fit a Qwen3_5ForConditionalGeneration"):
            publish(lab, repo_id=REPO)
        patch.setattr(export.Form, "_checked_and_merged", lambda *_: None)
        publish(lab, repo_id=REPO)
    old, commits = downloaded(own_hub, tmp_path / "old"), len(own_hub.model(REPO).commits)
    publish(lab, repo_id=REPO)
    publish(lab, repo_id=REPO)
    new = downloaded(own_hub, tmp_path / "new")

    assert len(own_hub.model(REPO).commits) == commits + 1
    torch.testing.assert_close(as_a_stranger(base, new)(IDS).logits, lab.expected)
    with children_in_process():
        assert sft.predict(old, [ROW]) == sft.predict(new, [ROW])


def test_merging_without_a_repository_gives_a_folder_with_the_bases_type_and_files(lab, base):
    def planned():
        return plan(lab.home, resolve(lab.request(publish={"merge": True}))).steps[-1].reasons

    assert planned() == ("the champion is not yet merged",)
    release = publish(lab, merge=True)
    model, original = as_a_stranger(release.folder), as_a_stranger(base)

    assert release.folder == lab.stored.with_name("merged") and release.changed
    assert type(model) is type(original) and not list(release.folder.glob("adapter*"))
    torch.testing.assert_close(model(IDS).logits, lab.expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(model.model.visual.state_dict(), original.model.visual.state_dict())
    assert json.loads((release.folder / "preprocessor_config.json").read_text()) == PROCESSOR
    assert not publish(lab, merge=True).changed and "merged" not in str(planned())


@pytest.mark.parametrize("merge", [False, True])
def test_the_cards_example_answers_as_sft_does(lab, monkeypatch, merge):
    monkeypatch.chdir(folder := publish(lab, merge=merge).folder)
    names = {"print": (prints := []).append}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], names)
    with children_in_process():
        [answer] = sft.predict(folder, [names["row"]])

    assert [answer["probabilities"]] == [pytest.approx(each, abs=1e-4) for each in prints]


def test_a_base_may_have_a_weight_that_nothing_uses_and_an_export_may_not(lab, base, tmp_path):
    file = shutil.copytree(base, tmp_path / "model") / "model.safetensors"
    save_file(load_file(file) | {"model.spare.weight": torch.ones(1)}, file)
    recipe = read_champions(lab.home, "mine").current.recipe
    how = {"numerics": numerics_for(recipe), "runtime": runtime_for(lab.home, recipe)}
    spec = ModelSpec(weights=file.parent, tokenizer=file.parent, **how)

    Engine().use(spec)
    with pytest.raises(Failure, match=r"has no use for 'model\.spare\.weight'"):
        Engine().use(spec, is_export=True)


@pytest.mark.parametrize(("spoilt", "is_refused"), [(slice(0, 3), False), (slice(5, None), True)])
def test_a_merged_mixture_in_bfloat16_may_differ_only_at_a_few_tokens(
    lab, tmp_path, monkeypatch, spoilt, is_refused
):
    base = save_base("qwen3_5_moe", tmp_path / "base")
    lora = LoraConfig(target_modules=[], target_parameters=["experts.down_proj"])
    get_peft_model(as_a_stranger(base), lora).save_pretrained(tmp_path / "adapter")
    recipe = read_champions(lab.home, "mine").current.recipe
    how = {"numerics": Numerics(dtype="bfloat16", quantize=None), "adapter": tmp_path / "adapter"}
    engine, runtime = Engine(), runtime_for(lab.home, recipe)
    engine.use(ModelSpec(weights=base, tokenizer=base, runtime=runtime, **how))
    before = engine._probe_logits()
    (after := before.clone())[:, spoilt] *= -1
    monkeypatch.setattr(engine, "_probe_logits", iter([before, after]).__next__)

    with pytest.raises(Failure, match="Once merged") if is_refused else nullcontext():
        assert engine.merge(tmp_path / "merged") == 0
