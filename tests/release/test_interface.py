"""A program that was written against a release keeps working, and its trainings stay cached."""

from functools import cache
from pathlib import Path

import pytest

from tests.release.interface import interface
from tests.release.releases import DEMOS, MISTRAINED, RELEASES, SECOND, held_out_groups, prepared

# Each of these has its line in the changelog.
CHANGED = {"key data.decontaminate defaults to false"}
CORRECTED = {*MISTRAINED, "the best checkpoint"}

# A training to which several releases gave the same key is checked once.
NOTED_BY = {
    (name, key): release
    for release in RELEASES
    for name, key in release.read("training_keys.json").items()
}
KEPT = [pytest.param(name, key, id=name) for name, key in NOTED_BY if name not in CORRECTED]


@pytest.fixture(scope="module")
def steps(tmp_path_factory, endpoint):
    project = cache(lambda release: release.unpack(tmp_path_factory.mktemp(release.name)))
    return cache(lambda release, name: prepared(project(release), name, endpoint))


def test_every_command_flag_key_and_python_name_that_a_manual_has_shown_is_still_there():
    documented = Path(__file__).with_name("documented.txt").read_text().splitlines()

    assert set(documented) - set(interface()) == CHANGED


@pytest.mark.parametrize(("name", "key"), KEPT)
def test_a_released_training_keeps_its_key(steps, name, key):
    assert steps(NOTED_BY[name, key], name).train.key == key


@pytest.mark.parametrize("name", sorted(CORRECTED))
def test_a_corrected_training_has_another_key(steps, name):
    assert (name, steps(SECOND, name).train.key) not in NOTED_BY


@pytest.mark.parametrize("name", DEMOS)
def test_a_demo_holds_out_the_groups_that_it_did(steps, name):
    assert held_out_groups(steps(SECOND, name)) == SECOND.read("held_out_groups.json")[name]
