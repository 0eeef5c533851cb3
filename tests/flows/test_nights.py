import pytest

from sft_core.config.layers import merge
from tests.support.commands import QUICK, User, ran
from tests.support.rows import graded, write_jsonl

# New rows, none, or a broken file, which is gone again by the next night.
MONTH = "++.+..+.++!.+..+.+..++..+.+..+"


def stored_bytes(user):
    """Without Prefect's folder, most of which is its UI."""
    files = (file for file in user.home.rglob("*") if "prefect" not in file.parts)
    return sum(file.lstat().st_size for file in files if file.is_file())


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_thirty_nights_each_end_and_are_told_rightly_on_a_disk_that_stops_filling(
    tmp_path, model_folder, hub, webhook
):
    user = User(tmp_path, HF_HOME=str(tmp_path / "hf"), **hub.environment, **webhook.environment)
    write_jsonl(tmp_path / "data/start.jsonl", graded(400))
    settings = {"model": {"name": str(model_folder())}, "data": {"path": "data"}}
    settings |= {"publish": {"repo_id": "owner/nightly"}}
    server, sizes = user.serve(user.recipe("nightly", **merge(QUICK, settings))), []
    try:
        for night, change in enumerate(MONTH):
            file = tmp_path / f"data/night-{night:02}.jsonl"
            if change == "+":
                write_jsonl(file, graded(12, 1000 + 12 * night))
            if change == "!":
                file.write_text('{"question": "cut off\n' * 3)
            record = user.json("run", "nightly.yaml", status=2 if change == "!" else 0)

            outcome = {"+": "promoted", ".": "unchanged", "!": "failed"}[change]
            assert webhook.outcomes(record["id"]) == [outcome], night
            assert ("train" in ran(record)) if change == "+" else not ran(record)
            user.sft("status", status=int(change == "!"))
            if change == "!":
                assert file.name in webhook.messages[-1]["text"]
                file.unlink()
            sizes.append(stored_bytes(user))
    finally:
        server.terminate()
        server.wait()

    print("Stored, in first nights:", *(f"{size / sizes[0]:.1f}" for size in sizes))
    assert len(MONTH) == len(webhook.messages) == 30
    assert len(hub.model("owner/nightly").commits) == 1 + MONTH.count("+")
    assert max(sizes) < 7 * sizes[0]
    assert len(list(user.home.glob("outputs/train/*"))) == 3
