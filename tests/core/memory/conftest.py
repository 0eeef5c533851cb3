from functools import cache

import pytest

from sft_core.memory import meta_model
from sft_core.memory.memory_profile import MemoryProfileJob, profile_work
from sft_core.model.files import pin_model
from tests.support.full_size import saved_config


@pytest.fixture(scope="session")
def config_folder(tmp_path_factory):
    """A full-size model's folder, with nothing in it but its config."""
    return cache(lambda name: saved_config(tmp_path_factory.mktemp("configs"), name))


@pytest.fixture(scope="session")
def profiled_job():
    """What the memory profile's worker would say, without the seconds that starting it takes."""
    return cache(meta_model.profile_model)


@pytest.fixture(scope="session")
def profiled(home, profiled_job):
    def of(recipe):
        work = profile_work(home, recipe, pin_model(recipe.model))
        return profiled_job(MemoryProfileJob(settings=work.settings, **work.how))

    return of
