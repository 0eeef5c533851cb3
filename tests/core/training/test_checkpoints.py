import pytest

from sft_core.base.errors import BadInput, Failure
from sft_core.training import checkpoints
from sft_core.training.checkpoints import Layout, Totals, folder_of, newest_intact

LAYOUT = Layout(processes=2, zero_stage=2)


@pytest.fixture
def work(tmp_path):
    for step in (5, 9, 10):
        folder_of(tmp_path, step).mkdir()
        (folder_of(tmp_path, step) / "rng_state.pth").write_bytes(b"state")
        checkpoints.finish(tmp_path, step, LAYOUT, Totals())
    return tmp_path


def test_a_fixed_number_is_kept(work):
    assert sorted(path.name for path in work.iterdir()) == ["checkpoint-10", "checkpoint-9"]
    assert newest_intact(work, LAYOUT).step == 10


@pytest.mark.parametrize(
    ("file", "content"), [("seal.json", None), ("rng_state.pth", None), ("rng_state.pth", b"sta")]
)
def test_the_one_before_is_used_when_the_newest_is_not_whole(work, file, content):
    path = folder_of(work, 10) / file
    path.unlink() if content is None else path.write_bytes(content)

    assert newest_intact(work, LAYOUT).step == 9


def test_another_number_of_ranks_names_the_setting_to_restore(work):
    with pytest.raises(BadInput, match=r"train\.processes=2"):
        newest_intact(work, LAYOUT.but(processes=4))


def test_a_disk_too_small_for_the_checkpoints_is_found_before_the_first_step(work):
    checkpoints.check_disk(work, 1000, saves=True)
    with pytest.raises(Failure, match=r"Training needs about .* `sft gc`"):
        checkpoints.check_disk(work, 10**15, saves=True)
