"""The 7B recipe on the hosts that people have."""

import json
from unittest.mock import patch

import pytest
import transformers as hf

from sft_core.base.errors import BadInput
from sft_core.config.layers import merge
from sft_core.config.recipe import parse_assignments
from sft_core.host.workers import run_workers
from sft_core.memory import memory_profile
from sft_core.memory.budget import Budget, Shape
from sft_core.memory.forecast import LongestRow
from sft_core.model.files import pin_model
from sft_core.model.paths import TreePath
from sft_core.pipeline import preflight
from sft_core.text.token_rows import TokenRows
from sft_core.training import job
from sft_core.training.batching import split_step
from sft_core.training.job import execution_for, forecast_for, memory_setup, settings_for
from tests.support import cuda
from tests.support.commands import invoke
from tests.support.full_size import rows
from tests.support.models import tiny_model, with_own_code
from tests.support.pipeline import Prepared, recipe_of
from tests.support.rows import graded, public_file, write_jsonl

GB = 1e9
FULL = {"lora": {"rank": 0}}


@pytest.fixture(autouse=True)
def large_host(monkeypatch):
    monkeypatch.setattr(job, "host_memory", lambda: 512 << 30)


@pytest.fixture(autouse=True)
def profile_in_process(monkeypatch, profiled_job):
    def run(workers, _folder):
        return [profiled_job(workers[0].job).as_figures()]

    monkeypatch.setattr(memory_profile, "run_workers", run)


@pytest.fixture
def seven_b(home, tmp_path, config_folder, profiled):
    """The forecast on these cards. What a pass saves is measured once, on a 4090."""

    def recipe(**overrides):
        return recipe_of("cot-verify", config_folder("7b"), "rows.jsonl", **overrides)

    with cuda.host_with(cuda.RTX_4090):
        found = profiled(recipe())

    class SevenB:
        def forecast(self, *cards, tokens=5000, **overrides):
            with cuda.host_with(*cards):
                own = recipe(**overrides)
                return forecast_for(
                    home, own, pin_model(own.model), found, LongestRow(tokens=tokens)
                )

        def budget(self, *cards):
            with cuda.host_with(*cards):
                execution = execution_for(home, recipe(), pin_model(recipe().model))
                setup = memory_setup(settings_for(recipe()), execution, execution.runtime.device)
                return Budget(found.footprint, setup)

    return SevenB()


def micro_batches(budget, groups):
    most = budget.capacity(budget.always_checkpoints)
    waves = split_step(groups, 1, TreePath.cost, most, None, budget.holds_batch)
    return [batch for [batch] in waves]


def assert_groups_stay_whole(budget, groups):
    batches = micro_batches(budget, groups)
    places = {id(row): place for place, batch in enumerate(batches) for row in batch}

    assert all(len({places[id(row)] for row in group}) == 1 for group in groups)
    assert all(budget.holds_batch(batch) for batch in batches)


def test_on_a_4090_a_micro_batch_holds_whole_groups_of_graded_solutions(seven_b):
    # Four solutions to a question, as long as the longest in GSM8K's graded ones.
    groups = [rows(250, 600, 4) for _ in range(16)]
    for number, group in enumerate(groups):
        for row in group:
            row.ids[0] = 100 + number
    budget = seven_b.budget(cuda.RTX_4090)

    assert budget.always_checkpoints
    assert_groups_stay_whole(budget, groups)


def test_and_of_the_real_ones(seven_b, home):
    file = public_file("gsm8k_graded.jsonl")
    settings = {"data": {"balance": "none"}}
    recipe = recipe_of("cot-verify", "HuggingFaceTB/SmolLM2-135M-Instruct", file, **settings)
    tokens, by_group = TokenRows(Prepared(home, recipe).tokenize.folder / "train"), {}
    for example, group in enumerate(tokens.examples["group"]):
        by_group.setdefault(group, []).extend(tokens.sequences(example))
    groups, budget = list(by_group.values()), seven_b.budget(cuda.RTX_4090)
    print(f"largest group {max(map(TreePath.cost, groups))}, capacity {budget.capacity(True)}")

    for start in range(0, len(groups), 16):
        assert_groups_stay_whole(budget, groups[start : start + 16])


def test_a_long_prefix_with_many_tails_is_split_where_its_keys_would_not_fit(seven_b):
    budget, group = seven_b.budget(cuda.H100), rows(4000, 40, 128)
    assert TreePath.cost(group) < budget.capacity(False) and not budget.always_checkpoints

    assert len(batches := micro_batches(budget, [group])) > 1
    assert all(budget.holds(Shape.of("tree", batch), False) for batch in batches)


@pytest.mark.parametrize(
    ("card", "verdict", "checkpointing"),
    [
        (cuda.T4, "too-large", True),
        (cuda.RTX_4090, "fits", True),
        (cuda.A100, "fits", True),
        (cuda.H100, "fits", False),
        (cuda.DIVIDED, "too-large", True),  # It may be given the slice of 10 GB.
        (cuda.Card("NVIDIA GB10", None, "12.1"), "unknown", None),
    ],
    ids=lambda each: getattr(each, "name", ""),
)
def test_the_longest_row_on_each_card(seven_b, card, verdict, checkpointing):
    found = seven_b.forecast(card)

    assert found.verdict == verdict
    assert checkpointing in (None, found.checkpointing)


def test_the_states_are_those_of_the_zero_paper(seven_b):
    """For each parameter, 2 bytes of weight, 2 of gradient and 12 for Adam."""
    size, bucket, eight = 7_615_616_512, 400e6, [cuda.H100] * 8

    def need(**train):
        found = seven_b.forecast(*eight, train=train, **FULL)
        return found.need.weights, found.need.gradients - bucket, found.need.optimizer

    assert need(zero_stage=0) == (2 * size, 2 * size, 12 * size)
    assert need(zero_stage=1) == (2 * size, 2 * size, 12 * size / 8)
    assert need(zero_stage=2) == (2 * size, 2 * size / 8, 12 * size / 8)
    assert need(zero_stage=3)[0] == pytest.approx(2 * size / 8 + 2.2 * GB, rel=0.02)
    assert need(adam_8bit=True)[2] == 6 * size / 8
    assert need(offload=True) == (2 * size, 0, 0)
    assert need(deepspeed={"zero_optimization": {"offload_optimizer": {"device": "cpu"}}})[2] == 0
    assert need(zero_stage=3, offload=True)[0] == pytest.approx(2.2 * GB, rel=0.02)


@pytest.mark.parametrize(
    ("cards", "overrides", "expected"),
    [
        ([cuda.T4], {}, "model.quantize=4bit"),
        ([cuda.T4] * 4, {}, "train.zero_stage=3"),
        ([cuda.H100], FULL, "train.offload=true"),
        ([cuda.H100] * 2, FULL, "train.adam_8bit=true"),
        ([cuda.A100, cuda.DISPLAY, cuda.A100], {}, "train.devices=0,2"),
        (
            [cuda.RTX_4090],
            {"train": {"extra": {"activation_checkpointing": False}}},
            "train.extra.activation_checkpointing=true",
        ),
        ([cuda.RTX_4090], {"tokens": 30000}, "data.max_length=10240"),
    ],
)
def test_each_setting_that_is_advised_does_fit(seven_b, cards, overrides, expected):
    found = seven_b.forecast(*cards, **overrides)
    assert found.verdict in ("tight", "too-large")
    assert (expected,) in [remedy.settings for remedy in found.remedies]
    assert f"--set {expected}  (" in found.describe()

    for remedy in found.remedies:
        changed = merge(overrides, parse_assignments(list(remedy.settings)))
        changed["tokens"] = changed.get("data", {}).get("max_length") or found.row.tokens
        then = seven_b.forecast(*cards, **changed)
        assert (then.verdict, then.bytes) == ("fits", remedy.bytes)


def test_offloading_is_neither_advised_nor_passed_where_the_host_lacks_the_memory(
    seven_b, monkeypatch
):
    monkeypatch.setattr(job, "host_memory", lambda: 64 << 30)

    assert "offload" not in seven_b.forecast(cuda.H100, **FULL).advice
    # Two blocks of 2³⁵ bytes, two of 2³⁴ and one of 2³¹ are pinned. Adam's moments are not.
    with pytest.raises(BadInput, match=r"166\.2 GB of the CPU's memory"):
        seven_b.forecast(cuda.H100, train={"offload": True}, **FULL).enforce()


def test_offloaded_weights_take_a_power_of_two_each(seven_b):
    """Three quarters of the 7B are matrices of 136 MB, for each of which torch pins 268."""
    found = seven_b.forecast(cuda.T4, train={"zero_stage": 3, "offload": True})
    mlp, tables, attention = 28 * 3 * 2**28, 2 * 2**31, 28 * 2 * (2**25 + 2**22)
    lora = found.offloaded - mlp - tables - attention

    assert 20 < lora / seven_b.budget(cuda.T4).trained < 32


def test_a_gathered_key_costs_what_flash_attention_s_backward_pass_allocates_for_it(seven_b):
    rates = Shape(*seven_b.budget(cuda.RTX_4090).footprint.activations.flash_backward)

    # In 2 bytes, a key and a value of 128: for each of 28 query heads, and for each of 4 groups.
    assert rates.gathered_keys == 14_336 + 2_048


def test_what_barely_fits_gets_a_warning_and_no_refusal(seven_b):
    found = seven_b.forecast(cuda.RTX_4090, tokens=12000)
    with patch("sft_core.memory.forecast.log.warning") as warning:
        found.enforce()

    assert found.verdict == "tight" and "--set" in warning.call_args.args[-1]


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (hf.T5Config(), "of type t5"),
        (hf.Blip2Config(), "does not run on text alone"),
        (hf.GPTNeoXConfig(num_hidden_layers=1), "the model has none of q_proj"),
        (
            hf.LlamaConfig(num_hidden_layers=2, intermediate_size=300_000),
            r"(?s)does not fit.* Tesla T4.*--set model.quantize=4bit",
        ),
    ],
)
def test_what_cannot_train_is_refused_from_its_config_alone(home, tmp_path, config, message):
    config.save_pretrained(tmp_path / "model")
    recipe = recipe_of("cot-verify", tmp_path / "model", "rows.jsonl")

    with cuda.host_with(cuda.T4), pytest.raises(BadInput, match=message):
        preflight.check_room(home, recipe, pin_model(recipe.model), lambda w: w.do(home))


def test_a_model_that_cannot_be_built_without_weights_is_not_refused(home, tmp_path, monkeypatch):
    tiny_model("llama").config.save_pretrained(tmp_path)
    code = with_own_code(tmp_path) / "own.py"
    code.write_text(
        code.read_text() + "Model.post_init = lambda self: self.lm_head.weight.tolist()\n"
    )
    monkeypatch.setattr(memory_profile, "run_workers", run_workers)
    recipe = recipe_of("cot-verify", tmp_path, "rows.jsonl", model={"trust_remote_code": True})
    with patch.object(memory_profile.log, "warning") as warning:
        preflight.check_room(home, recipe, pin_model(recipe.model), lambda work: work.do(home))

    assert "meta tensor" in warning.call_args.args[-1]


def test_plan_says_that_the_7b_does_not_fit_a_t4_and_what_would(
    tmp_path, config_folder, monkeypatch
):
    monkeypatch.setenv("SFT_HOME", str(tmp_path / "home"))
    data = write_jsonl(tmp_path / "rows.jsonl", graded(40))
    arguments = ["plan", "cot-verify", "--model", str(config_folder("7b")), "--data", str(data)]
    with cuda.host_with(cuda.T4):
        result = invoke(*arguments, "--json")
    memory = json.loads(result.stdout)["memory"]

    assert (memory["verdict"], memory["device"]["name"]) == ("too-large", "Tesla T4")
    assert memory["row"]["tokens"] == 5000 and 19 * GB < memory["bytes"] < 22 * GB
    assert ["model.quantize=4bit"] in [each["settings"] for each in memory["remedies"]]
    assert memory["adapts"].startswith("The LoRA adapts q_proj, k_proj, v_proj, o_proj: 112")
    assert not list(tmp_path.glob("home/outputs/*"))
