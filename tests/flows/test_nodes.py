"""Two nodes: this host, and the same again through a real sshd on another loopback address."""

import re
import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from sft_core.config.layers import merge
from sft_core.host.hardware import gpus
from sft_core.host.processes import free_port
from tests.support.commands import QUICK, User, wait_for
from tests.support.rows import graded, write_jsonl

SSHD = shutil.which("sshd", path="/usr/sbin:/usr/bin")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not SSHD or bool(gpus()), reason="needs sshd")]


@pytest.fixture(scope="module")
def ssh(tmp_path_factory):
    folder, port = tmp_path_factory.mktemp("ssh"), free_port()
    subprocess.run(["ssh-keygen", "-qt", "ed25519", "-N", "", "-f", folder / "key"], check=True)
    (folder / "known").write_text(f"[127.0.0.2]:{port} {(folder / 'key.pub').read_text()}")
    (folder / "config").write_text(
        f"ListenAddress 127.0.0.2:{port}\nHostKey {folder}/key\nPidFile none\nStrictModes no\n"
        f"AuthorizedKeysFile {folder}/key.pub\nPasswordAuthentication no\nUsePAM yes\n"
    )
    if psutil.Process().uids().effective == 0:
        Path("/run/sshd").mkdir(exist_ok=True)
    with subprocess.Popen([SSHD, "-Df", folder / "config"]) as server:
        yield f"ssh -F none -p {port} -i {folder}/key -oUserKnownHostsFile={folder}/known"
        server.terminate()


@pytest.fixture(scope="module")
def user(tmp_path_factory, model_folder, ssh):
    user = User(tmp_path_factory.mktemp("nodes"), SFT_SSH=ssh)
    write_jsonl(user.folder / "graded.jsonl", graded(150))
    (user.folder / "hosts").write_text("localhost slots=1\n127.0.0.2 slots=1\n")
    sources = {"model": {"name": str(model_folder())}, "data": {"path": "graded.jsonl"}}
    server = user.serve(user.recipe("quick", **merge(QUICK, sources)))
    yield user
    server.terminate()
    server.wait()


def ranks(user):
    """By their arguments, since SFT_HOME does not go to another host."""
    commands = {it: " ".join(it.info["cmdline"] or ()) for it in psutil.process_iter(["cmdline"])}
    return [
        process
        for process, command in commands.items()
        if re.match(r"\S+ (-u )?-m sft_core.training.worker ", command)
        and str(user.home) in command
    ]


def test_two_nodes_train_to_the_loss_of_one(user):
    options = ("run", "quick.yaml", "--until", "train", "--set", "train.max_steps=10")
    one = user.json(*options)["steps"][4]
    shutil.rmtree(one["output"])
    two = user.json(*options, "--set", "train.hostfile=hosts")["steps"][4]

    assert (one["figures"]["processes"], two["figures"]["processes"]) == (1, 2)
    assert two["figures"]["loss"] == pytest.approx(one["figures"]["loss"], abs=1e-5)


def test_killing_the_run_leaves_no_rank_on_either(user):
    options = ("--set", "train.hostfile=hosts", "--set", "train.max_steps=99999")
    run = user.start("sft", "run", "quick.yaml", *options, stderr=subprocess.DEVNULL)
    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")))
    by_ssh = [any("sshd" in each.name() for each in rank.parents()) for rank in ranks(user)]
    run.send_signal(signal.SIGKILL)
    run.wait()

    assert sorted(by_ssh) == [False, True]
    wait_for(lambda: not ranks(user), 15)
