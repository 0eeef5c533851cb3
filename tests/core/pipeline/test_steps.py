"""What reruns training, and what must not."""

import shutil
from dataclasses import replace

import pytest

from sft_core.base.errors import BadInput
from sft_core.config.layers import merge
from sft_core.config.recipe import parse_assignments
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, write_jsonl


@pytest.fixture
def prepare(home, model_folder, tmp_path):
    def run(*assignments, rows=None, model=None):
        data = write_jsonl(tmp_path / "rows.jsonl", rows or graded(40))
        overrides = merge({"data": {"holdout": 0.3}}, parse_assignments(list(assignments)))
        return Prepared(
            home, recipe_of("cot-verify", model or model_folder(), data, **overrides), True
        )

    return run


@pytest.mark.parametrize(
    "assignment",
    [
        "train.micro_batch_size=1",
        "train.save_steps=5",
        "train.eval_steps=5",
        "train.zero_stage=3",
        "train.share_prefixes=false",
        "train.report_to=tensorboard",
        "train.extra.logging_steps=1",
        "validation.max_rows=5",
        "gate.tolerance=0.1",
        "publish.private=false",
        "data.max_rejected=0.5",
        "model.attention=eager",
        "train.save_minutes=1",
        "train.stall_minutes=1",
        "train.devices=[0]",
        "train.offload=true",
        "train.deepspeed.zero_optimization.reduce_bucket_size=5e7",
        "gate.min.accuracy=0.5",
        "publish.merge=true",
        "keep.runs=1",
        "notify.webhook_env=OTHER",
    ],
)
def test_an_unrelated_setting_tokenizes_and_trains_nothing_again(prepare, assignment):
    before, after = prepare(), prepare(assignment)

    assert all(output.cached for output in after.outputs)
    assert after.train.key == before.train.key


@pytest.mark.parametrize(
    "assignment",
    [
        "train.learning_rate=1",
        "train.seed=1",
        "train.epochs=1",
        "train.batch_size=2",
        "lora.alpha=1",
        "train.deepspeed.gradient_clipping=0.5",
        "train.extra.weight_decay=1",
        "model.quantize=4bit",
        "data.holdout=0.5",
        "data.train_on=all",
        "data.responses=[Wrong, Right]",
        "data.prompt_template='{{ question }}{{ solution }}'",
    ],
)
def test_a_setting_that_decides_the_weights_changes_the_key(prepare, assignment):
    assert prepare(assignment).train.key != prepare().train.key


def test_a_training_whose_key_holds_its_bucket_size_is_still_found(prepare):
    tuned = {"zero_optimization": {"reduce_bucket_size": 123}}
    work = prepare("train.seed=7").train
    released = replace(
        work, settings=work.settings.but(deepspeed=tuned), function=lambda *_, **__: {}
    )
    released.do(prepare().home)
    bucket = "train.deepspeed.zero_optimization.reduce_bucket_size"

    for size in (123, 456):
        now = prepare("train.seed=7", f"{bucket}={size}").train
        assert now.key == released.key != work.key
        assert now.how["execution"].train.deepspeed == {
            "zero_optimization": {"reduce_bucket_size": size}
        }


def test_slicing_by_a_column_reads_the_rows_again_and_no_more(prepare):
    before, after = prepare(), prepare("validation.slice_by=solution")

    assert [output.cached for output in after.outputs] == [False, True, True, True]
    assert after.train.key == before.train.key
    with pytest.raises(BadInput, match=r"slice_by names 'solutions'.* Did you mean solution\?"):
        prepare("validation.slice_by=solutions")


def test_the_adapter_to_go_on_from_counts_by_its_content(prepare, tmp_path):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text("{}")
    keys = []
    for content in (b"one", b"two", b"one"):
        (adapter / "adapter_model.safetensors").write_bytes(content)
        keys.append(prepare(f"train.init_from={adapter}").train.key)

    assert keys[0] == keys[2] and len({*keys, prepare().train.key}) == 3
    assert prepare("train.init_from=champion").train.key == prepare().train.key  # There is none.


def test_new_rows_that_are_all_dropped_train_nothing(prepare):
    assert (
        prepare(rows=[{"question": "?"}, *graded(40), *graded(3)]).train.key == prepare().train.key
    )


def test_a_model_counts_by_its_weights_and_not_by_its_name_or_readme(
    prepare, model_folder, tmp_path
):
    copy = shutil.copytree(model_folder(), tmp_path / "copy")
    (copy / "README.md").write_text("new")
    (copy / "generation_config.json").write_text('{"top_k": 3}')
    assert prepare(model=copy).train.key == prepare().train.key

    weights = copy / "model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-1] + b"\x01")
    assert prepare(model=copy).train.key != prepare().train.key


def test_a_model_without_tokenizer_files_is_refused(prepare, model_folder, tmp_path):
    copy = shutil.copytree(
        model_folder("qwen2_5", "qwen2"), tmp_path / "copy", ignore=shutil.ignore_patterns("tok*")
    )

    with pytest.raises(BadInput, match="tokenizer"):
        prepare(model=copy)
