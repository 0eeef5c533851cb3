from pathlib import Path

import pytest

from docs.settings_reference import settings_reference
from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, parse_assignments
from sft_core.pipeline.tracks import resolve_in
from sft_core.store.home import Home


def resolved(recipe="cot-verify", *assignments, **options):
    return resolve_in(
        Home(Path("/nowhere")),
        Request(recipe=str(recipe), overrides=parse_assignments(list(assignments)), **options),
    )


def test_cot_verify_resolves_to_the_published_settings():
    recipe = resolved().recipe

    assert (recipe.model.name, recipe.data.path) == (
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-7B",
        ("Zigeng/CoT-Verification-340k",),
    )
    assert tuple(dict(recipe.lora).values()) == (
        256,
        512,
        0.05,
        ("q_proj", "k_proj", "v_proj", "o_proj"),
    )
    assert (recipe.train.epochs, recipe.train.batch_size, recipe.train.learning_rate) == (
        2,
        64,
        3e-5,
    )
    assert (recipe.data.max_length, recipe.data.too_long, recipe.train.zero_stage) == (
        5000,
        "drop",
        2,
    )
    assert (
        recipe.train.extra.items() >= {"lr_scheduler_type": "cosine", "warmup_steps": 0.05}.items()
    )


def test_chat_and_quirky_resolve_to_the_published_settings():
    chat, quirky = resolved("chat").recipe, resolved("quirky").recipe

    assert (
        chat.lora.rank,
        chat.data.train_on,
        chat.data.too_long,
        chat.data.splits.validation,
    ) == (0, "all", "cut", "test")
    assert (chat.train.learning_rate, chat.train.batch_size, chat.train.extra["max_grad_norm"]) == (
        9.65e-6,
        8,
        0,
    )
    assert (quirky.lora.rank, quirky.data.train_on, quirky.data.balance) == (8, "choice", "both")
    assert (
        quirky.train.eval_steps,
        quirky.train.batch_size,
        quirky.train.extra["warmup_steps"],
    ) == (100, 32, 0.15)
    assert chat.schedule is quirky.schedule is None


def test_an_heir_inherits_all_but_name_schedule_and_repository(tmp_path, monkeypatch):
    (tmp_path / "base.yaml").write_text(
        "extends: cot-verify\nname: x\n"
        "publish: {repo_id: a/b, private: false}\ndata: {path: rows.csv}"
    )
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/mine.yaml").write_bytes(
        "\ufeffextends: ../base.yaml\r\nlora:\r\ntrain: {learning_rate: 1e-4}".encode()
    )
    monkeypatch.chdir(tmp_path / "sub")
    recipe = resolved("mine.yaml").recipe

    assert (recipe.name, recipe.schedule, recipe.publish.repo_id, recipe.publish.private) == (
        "mine",
        None,
        None,
        False,
    )
    assert (recipe.train.learning_rate, recipe.train.epochs, recipe.lora.rank) == (1e-4, 2, 256)
    assert recipe.data.path == (str(tmp_path / "rows.csv"),)
    assert resolved("mine.yaml", data="rows.csv").recipe.data.path == (
        str(tmp_path / "sub/rows.csv"),
    )


def test_a_demo_of_ones_own_recipe_keeps_its_data_and_shrinks_its_model(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        "extends: cot-verify\nmodel: {name: big/model, revision: v1}\ndata: {path: rows.csv}"
    )
    recipe = resolved(tmp_path / "mine.yaml", demo=True).recipe

    assert (recipe.model.name, recipe.model.revision) == (
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        None,
    )
    assert recipe.data.path == (str(tmp_path / "rows.csv"),)
    assert recipe.train.max_steps and recipe.data.max_rows is None and recipe.data.holdout == 0.1


def test_a_trial_has_its_own_champion_and_no_repository_unless_it_names_one(tmp_path):
    (file := tmp_path / "prod.yaml").write_text(
        "extends: cot-verify\npublish: {repo_id: team/prod}"
    )
    trials = [
        resolved(file, demo=True),
        resolved(file, model="a/b"),
        resolved(file, "data.path=a/b"),
    ]
    tuned = resolved(file, "train.epochs=1")

    assert (tuned.track, tuned.recipe.publish.repo_id) == ("prod", "team/prod")
    assert len({"prod", *(trial.track for trial in trials)}) == 4
    assert [trial.recipe.publish.repo_id for trial in trials] == [None] * 3
    assert resolved(file, demo=True, repo_id="me/try").recipe.publish.repo_id == "me/try"


def test_other_data_does_not_inherit_the_splits_of_the_recipes_own():
    assert resolved("chat", data="a/b").recipe.data.splits.validation is None


def test_set_takes_yaml_and_null_lifts_a_limit():
    recipe = resolved(
        "cot-verify",
        "data.max_length=null",
        "train.extra.adam_epsilon=1e-6",
        "lora.modules=[a, b]",
        "data.balance=none",
    ).recipe

    assert (recipe.data.max_length, recipe.lora.modules, recipe.data.balance) == (
        None,
        ("a", "b"),
        "none",
    )
    assert recipe.train.extra["adam_epsilon"] == 1e-6 and "weight_decay" in recipe.train.extra


@pytest.mark.parametrize(
    ("assignment", "message"),
    [
        ("trian.epochs=1", "trian is not a setting. Did you mean train?"),
        ("learning_rate=1", "Did you mean train.learning_rate?"),
        ("train.epochs=-1", "train.epochs: -1 should be greater"),
        ("train.batch_size=true", "train.batch_size: True should be a number"),
        ("train.learning_rate=.nan", "train.learning_rate"),
        ("train=3", "train should hold settings"),
        ("data.holdout=10", "data.holdout: 10 should be less than 1"),
        ("data.columns.answer=x", "data.columns.answer"),
        ("data.encoding=klingon", "data.encoding"),
        ("data.prompt_template={{ question }}: x", "not YAML"),
        ("model.dtype=fp8", "model.dtype: 'fp8' should be 'auto'"),
        ("schedule.cron=nightly", "schedule.cron"),
        ("schedule.timezone=Mars", "schedule.timezone"),
        ("train.extra.packing=true", "train.share_prefixes"),
        ("train.extra.hub_token=x", "HF_TOKEN"),
        ("train.extra.router_aux_loss_coef=0.01", "set train.router_loss"),
        ("train.router_loss=-1", "train.router_loss"),
        ("train.keep_best=true", "train.eval_steps"),
        ("gate.min.acuracy=0.5", "Did you mean accuracy?"),
        ("gate.max.hard.loss=1", "hard.loss is not a metric"),
        ("gate.max.reasoning.mean_tokens=1", "is not a metric"),
        ("validation.sets.reasoning=a.csv", "is taken"),
        ("validation.reasoning={path: a, serve: b, endpoint: 'http://c'}", "not both"),
        ("notify.webhook_env=https://hooks.test/secret", "takes the name of the environment"),
    ],
)
def test_a_bad_setting_is_named(assignment, message):
    with pytest.raises(BadInput) as error:
        resolved("cot-verify", assignment)

    assert message in str(error.value)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: a.yaml", "circle"),
        ("- 1", "should hold settings"),
        ("a: 1\na: 2", "duplicate key"),
        ("lora: {}", "model is missing"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, message):
    (tmp_path / "a.yaml").write_text(text)

    with pytest.raises(BadInput, match=message):
        resolved(tmp_path / "a.yaml")


def test_the_settings_reference_is_current():
    assert (Path(__file__).parents[3] / "docs/settings.md").read_text() == settings_reference(), (
        "run `make docs`"
    )


@pytest.mark.parametrize("name", ["splits", "init_from"])
def test_a_set_may_have_the_name_of_a_setting(tmp_path, name):
    (tmp_path / "champion").mkdir()
    (tmp_path / "a.yaml").write_text(f"extends: chat\nvalidation: {{sets: {{{name}: champion}}}}")
    [found] = resolved(tmp_path / "a.yaml").recipe.validation.sets.values()

    assert found.path == (str(tmp_path / "champion"),)
