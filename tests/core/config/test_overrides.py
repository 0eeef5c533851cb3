import pytest

from sft_core.base.errors import BadInput
from sft_core.config.recipe import Request, resolve, with_settings


def overrides(given=None, typed=""):
    return with_settings(Request(recipe="cot-verify", overrides=given), typed).overrides


@pytest.mark.parametrize(
    "typed",
    [
        "train.max_steps=40\ndata.responses=[No way, Yes]",
        "\r\n  train.max_steps = 40\r\n\r\ndata.responses=[No way, Yes]\r\n",
        "--set train.max_steps=40 --set 'data.responses=[No way, Yes]'",
        '--set=train.max_steps=40 \\\n  --set "data.responses=[No way, Yes]"',
    ],
)
def test_settings_are_typed_as_set_takes_them(typed):
    expected = {"train": {"max_steps": 40}, "data": {"responses": ["No way", "Yes"]}}

    assert overrides(typed=typed) == expected


def test_dotted_and_nested_keys_merge_and_what_is_typed_wins():
    given = {"train": {"seed": 1, "epochs": 3}, "train.max_steps": 40}
    request = with_settings(Request(recipe="cot-verify", overrides=given), "train.seed=2")
    train = resolve(request).recipe.train

    assert (train.seed, train.epochs, train.max_steps) == (2, 3, 40)


def test_a_dot_in_a_metrics_name_stays():
    limits = {"hard.accuracy": 0.7}

    assert overrides({"gate.min": limits}) == overrides({"gate": {"min": limits}})
    assert overrides({"gate.min": limits}) == {"gate": {"min": limits}}


@pytest.mark.parametrize(("typed", "said"), [("epochs 2", "KEY=VALUE"), ("--set 'a=1", "quote")])
def test_a_line_that_is_no_setting_is_quoted_back(typed, said):
    with pytest.raises(BadInput, match=said) as refusal:
        overrides(typed=typed)

    assert typed in str(refusal.value)
