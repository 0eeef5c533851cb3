"""A host under `sft serve`, on which a night can be run again and again, and disturbed."""

import shutil
import subprocess
import threading
import time
from contextlib import ExitStack, suppress
from itertools import count

import httpx
import psutil

from sft_core.config.layers import merge
from tests.support.commands import QUICK, User, wait_for
from tests.support.rows import graded, write_jsonl

WEIGHTS = "adapter_model.safetensors"
MAX_STEPS, SAVE_STEPS = 100, 10

# What must be missing from the store for each step to have work to do.
OUTPUTS = {"download": ("download", "tokenizer", "weights"), "validate": ("score",)}
OUTPUTS |= {"publish": ("reload",)}
_NIGHTS = count()  # Hosts may share a Hub.


class Host(ExitStack):
    def __init__(self, folder, model, hub, webhook, **own):
        super().__init__()
        self.hub, self.webhook = hub, webhook
        self.user = User(folder, HF_HOME=str(folder / "hf"), **hub.environment)
        # By LFS, whose routes the campaign's faults name. `test_remote.py` has those of Xet.
        self.user.environment |= webhook.environment | {"HF_HUB_DISABLE_XET": "1"}
        self.data = write_jsonl(folder / "graded.jsonl", graded(4000))
        settings = {
            "model": {"name": str(model)},
            "data": {"path": "graded.jsonl"},
            "lora": {"dropout": 0.1},  # So that the random state has to be restored too.
            "train": {"max_steps": MAX_STEPS, "save_steps": SAVE_STEPS, "stall_minutes": 0.3},
            "validation": {"max_rows": 200},
        }
        self.user.recipe("quick", **merge(merge(QUICK, settings), own))

    def boot(self):
        """And run one night in peace, to compare the others with."""
        self.user.home.mkdir()
        mount = ["mount", "-t", "tmpfs", "-o", "size=600m", "tmpfs", self.user.home]
        self.has_own_disk = subprocess.run(mount, capture_output=True).returncode == 0
        if self.has_own_disk:
            self.callback(subprocess.run, ["umount", "--lazy", self.user.home])
        self.serve()
        self.callback(lambda: (self.server.terminate(), self.server.wait()))
        self.standing = len(self.user.processes())

        self.commands = set()
        self.run_in_peace()

    def run_in_peace(self):
        self.start()
        self.undisturbed = self.finish(each_look=self._note_commands)
        self.weights = (self.undisturbed.model / WEIGHTS).read_bytes()

    def keep_champion(self):
        shutil.copytree(self.user.home / "champions", self.user.folder / "champions")

    def serve(self):
        self.server = self.user.serve("quick.yaml")

    def start(self, *redone):
        """With a new repository, and no champion but any that `keep_champion` has kept. It cannot
        end before `finish` is called."""
        wait_for(lambda: all(each.state != "running" for each in self.user.records()))
        shutil.rmtree(self.user.home / "champions", ignore_errors=True)
        if (kept := self.user.folder / "champions").exists():
            shutil.copytree(kept, self.user.home / "champions")
        for kind in (kind for step in redone for kind in OUTPUTS.get(step, (step,))):
            shutil.rmtree(self.user.home / "outputs" / kind, ignore_errors=True)
        self.repo, self._may_end = f"owner/night-{next(_NIGHTS)}", threading.Event()
        self.hub.faults = {"tag": [self._may_end]}
        deployment = self.user.api.get("/deployments/name/sft/quick").json()["id"]
        run = {"parameters": {"repo_id": self.repo}, "state": {"type": "SCHEDULED"}}
        made = self.user.api.post(f"/deployments/{deployment}/create_flow_run", json=run)
        assert made.is_success, made.text
        self.id = made.json()["id"]

    @property
    def record(self):
        ours = (each for each in self.user.records() if each.request["repo_id"] == self.repo)
        return next(ours, None)

    def wait_for_step(self, step):
        def has_begun():
            record = self.record
            return record and step in (record.step, *(each.name for each in record.steps))

        wait_for(has_begun, every=0.01)

    def wait_for_checkpoint(self, step):
        def newest():
            manifests = self.user.home.glob("work/*/checkpoint-*/seal.json")
            return max((int(each.parent.name.split("-")[1]) for each in manifests), default=0)

        wait_for(lambda: _or_false(newest) >= step, every=0.01)

    def process(self, name):
        """Once it is there."""
        kinds = {
            "worker": [(" -m sft_core.", ".worker"), ("sft-replica",)],
            "launcher": [("sft_core.training.node",)],
            "fork server": [("sft_core.host.fork_server",)],
            "flow": [("prefect.", "engine")],
            "server": [("-m deployments.web",)],
            "runner": [("deployments.runner",)],
        }[name]

        def find():
            found = [each for words in kinds for each in self.user.processes(*words)]
            return [each for each in found if "guard.py" not in " ".join(each.cmdline())]

        return wait_for(lambda: _or_false(find), every=0.01)[0]

    def finish(self, retry=False, each_look=lambda: None):
        """The record, once the night has ended well. Without `retry`, nobody helps it."""
        self._may_end.set()

        def has_ended():
            each_look()
            if not (record := self.record):
                return False
            with suppress(httpx.HTTPError, KeyError, ValueError):  # The server may be restarting.
                if (state := self.user.state_of(record.id)) == "Failed":
                    assert retry, f"{record.error}\n{self.user.log.read_text()[-3000:]}"
                    self.user.set_state(record.id, "SCHEDULED")
                return state == "Completed" and record.state == "completed"

        wait_for(has_ended, 300)
        return self.record

    def assert_unharmed(self, record):
        repo = self.hub.model(self.repo)

        assert (record.model / WEIGHTS).read_bytes() == repo.files[WEIGHTS] == self.weights
        assert len(repo.commits) == 2 and list(repo.tags.values()) == [1]
        assert record.metrics == self.undisturbed.metrics
        self.assert_no_process_is_left()

    def assert_no_process_is_left(self):
        deadline = time.monotonic() + 20
        while len(left := self.user.processes()) > self.standing:
            assert time.monotonic() < deadline, [each.cmdline() for each in left]
            time.sleep(0.2)

    def _note_commands(self):
        for process in self.user.processes():
            with suppress(psutil.Error):
                self.commands.add(" ".join(process.cmdline()))


def _or_false(look):
    """What is looked at may go at that very moment."""
    try:
        return look()
    except (OSError, psutil.Error):
        return False
