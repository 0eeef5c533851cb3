import pickle

import pytest

from sft_core.base.errors import BadInput, SettingKey, key_known_as


def test_only_the_key_is_renamed_and_not_a_users_text_that_spells_it():
    error = BadInput(SettingKey("model.name"), ": ./model.name has no weights.")
    from_a_child = pickle.loads(pickle.dumps(error))

    with (
        pytest.raises(BadInput) as raised,
        key_known_as("data.path", "--data"),
        key_known_as("model.name", "sample.models"),
    ):
        raise from_a_child

    assert str(error) == "model.name: ./model.name has no weights."
    assert str(raised.value) == "sample.models: ./model.name has no weights."
