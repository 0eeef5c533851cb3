"""Data, a base model and `publish.to` on a real S3 server."""

import json
import signal
import subprocess
from contextlib import chdir
from unittest.mock import patch

import pytest
import xxhash

import sft
from sft_core.base.digests import digest_of
from sft_core.base.errors import BadInput, Unavailable
from sft_core.config.layers import merge
from sft_core.host.watchdog import every
from sft_core.release.out_folder import OutFolder
from sft_core.release.shelf import Shelf
from sft_core.remote.storage import Storage
from sft_core.store import Home
from tests.support.commands import QUICK, User
from tests.support.rows import graded
from tests.support.s3 import S3, SECRET, needs_s3
from tests.support.verifiers import unlabelled

pytestmark = needs_s3
TO, ROWS = "s3://bucket/verifier", unlabelled(graded(3, start=900))


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with S3(tmp_path_factory.mktemp("s3")) as s3:
        yield s3


@pytest.fixture
def reaching(s3):
    """This very process."""
    with patch.dict("os.environ", s3.environment):
        type(s3.files).clear_instance_cache()
        yield s3
    s3.answer = s3.hold = None


def whole_model(s3):
    """The current tag, once the files that a reader would get have been checked."""
    index = json.loads(s3.files.cat(f"{TO}/sft-models.json"))
    version = index["tags"][index["current"]]
    folder = f"{TO}/{version['folder']}"
    files = {name: s3.files.cat(f"{folder}/{name}") for name in version["files"]}
    weights = {"model.safetensors": xxhash.xxh3_128_hexdigest(files["model.safetensors"])}
    metadata, trust = (
        json.loads(files["sft.json"]),
        json.loads(s3.files.cat(f"{folder}/trust.json")),
    )
    assert metadata["weights"] == digest_of(weights)
    assert metadata["model"] == trust["model"] and metadata["model"][:8] in index["current"]
    return index["current"]


def test_a_run_is_killed_in_mid_upload_retried_and_rolled_back_and_readers_always_get_a_model(
    reaching, tmp_path, model_folder
):
    s3, user, seen = reaching, User(tmp_path), []
    s3.files.put(f"{model_folder()}/", "bucket/base/", recursive=True)
    s3.files.pipe("bucket/data/rows.jsonl", "\n".join(map(json.dumps, graded(150))).encode())
    own = {"model": {"name": "s3://bucket/base"}, "data": {"path": "s3://bucket/data"}}
    own |= {"publish": {"to": TO, "merge": True}, "gate": {"tolerance": 0.2}}
    recipe = user.recipe("quick", **merge(QUICK, own))

    def loaded(tag=None):
        """On a machine that has nothing but the URL."""
        with patch.dict("os.environ", SFT_HOME=str(tmp_path / "none")), sft.load(TO, tag) as model:
            return model.tag, pytest.approx([it["score"] for it in model.predict(ROWS)], abs=1e-5)

    def champions():
        with chdir(tmp_path), patch.dict("os.environ", SFT_HOME=str(user.home)):
            return [each["score"] for each in sft.predict(recipe, ROWS)]

    def look():
        try:
            seen.append(whole_model(s3))
        except Exception as error:
            seen.append(repr(error))

    first = user.json("run", recipe)["published"]
    at_first = champions()
    assert first["to"] == TO and loaded() == (first["tag"], at_first)
    with every(0.2, look):
        s3.hold = b"/model.safetensors HTTP"
        run = user.start("sft", "run", recipe, "--set", "train.seed=1", stderr=subprocess.DEVNULL)
        assert s3.is_holding.wait(240)
        run.send_signal(signal.SIGKILL)
        run.wait()
        s3.hold, begun = None, s3.files.glob(f"{TO}/v2-*/*")
        assert begun and not any(each.endswith("/config.json") for each in begun)
        assert loaded() == (first["tag"], at_first)

        record = user.json("resume", user.records()[0].id)
        second, at_second = record["published"], champions()
        assert loaded() == (second["tag"], at_second) != (first["tag"], at_first)
        look()
        user.in_process("rollback", recipe)
        look()

    assert loaded() == (first["tag"], at_first)
    assert loaded("v2") == (second["tag"], at_second)
    assert set(seen) == {first["tag"], second["tag"]}
    assert len(s3.files.glob(f"{TO}/v*")) == 2
    assert not [it for it in user.home.rglob("*.json") if SECRET in it.read_text()]


def test_a_fault_is_retried_only_if_that_may_help_and_names_its_setting(reaching, tmp_path):
    def check(location="s3://bucket/other", **variables):
        with patch.dict("os.environ", variables):
            type(reaching.files).clear_instance_cache()
            Shelf(Home(tmp_path), location).check_is_writable()

    with pytest.raises(BadInput, match=r"publish.to: s3://bucket/other is refused \(HTTP 403"):
        check(AWS_ACCESS_KEY_ID="reader")
    with pytest.raises(BadInput, match=r"publish.to: .* refused") as wrong:
        check("s3://bucket/other", AWS_SECRET_ACCESS_KEY=SECRET + "-not")
    reaching.answer = 503
    with pytest.raises(Unavailable, match="HTTP 503"):
        check()
    reaching.answer, reaching.hold = None, b"may-write HTTP"
    with pytest.raises(Unavailable, match=r"(?i)timeout"):
        check(SFT_TIMEOUT_SECONDS="0.3")

    assert SECRET not in str(wrong.value)


def test_an_export_that_dies_there_has_no_config_and_the_next_finishes_it(reaching, monkeypatch):
    url, write = "s3://bucket/exported", Storage.write
    old = {"config.json": b"old", "model.safetensors": b"old", "gone.txt": b"old"}
    new = {"config.json": b"new", "model.safetensors": b"new", "tokenizer.json": b"new"}
    OutFolder("--out", url).write(old)

    def dying(storage, name, file):
        if name == "tokenizer.json":
            raise KeyboardInterrupt
        write(storage, name, file)

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(Storage, "write", dying)
        OutFolder("--out", url).write(new)
    assert not reaching.files.exists(f"{url}/config.json")
    OutFolder("--out", url).write(new)
    there = reaching.files.cat(reaching.files.find(url))
    assert {name.rpartition("/")[2]: there[name] for name in there if "sft-" not in name} == new

    reaching.files.pipe(f"{url}/model.safetensors", b"own")
    with pytest.raises(BadInput, match=r"changed since \(model.safetensors\)"):
        OutFolder("--out", url)
