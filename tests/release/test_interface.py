"""A program that was written against a release keeps working, and its trainings stay cached."""

import json

import pytest

from tests.release.interface import interface
from tests.release.project import RECORDED, training_key, unpack

KEYS = json.loads((RECORDED / "training_keys.json").read_text())


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("project"))


def test_every_released_command_flag_key_and_python_name_is_still_there():
    released = (RECORDED / "interface.txt").read_text().splitlines()

    assert set(released) - set(interface()) == set()


@pytest.mark.parametrize("name", KEYS)
def test_a_released_training_keeps_its_key(home, project, name):
    assert training_key(home, project, name) == KEYS[name]
