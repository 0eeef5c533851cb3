"""Nights whose model, data, repository and webhook are all remote, run cheaply.

One Python process makes them all, by `sft.run`, so its imports are paid for once. Only the first
night trains. Each later one fetches everything again, and publishes the champion to a new
repository. Every wait is a few hundred times shorter than it is.
"""

import json
import shutil
import subprocess
from contextlib import ExitStack
from itertools import count

import pandas as pd

from sft_core.config.layers import merge
from tests.support.commands import QUICK, User
from tests.support.hub import IMPATIENT_XET, Hub
from tests.support.rows import graded
from tests.support.web import Web
from tests.support.webhook import Webhook

WINDOW_SECONDS = 1
IMPATIENT = IMPATIENT_XET | {
    "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    "SFT_TIMEOUT_SECONDS": "0.5",
    "SFT_RETRY_SECONDS": f"0.05,0.2,{WINDOW_SECONDS}",
    "HF_XET_CLIENT_READ_TIMEOUT": "500ms",
}

_NIGHTS = """
import json, sys, time, types
import sft
from deployments.terminal import show_progress
from huggingface_hub import HfFileSystem, constants, file_download
from huggingface_hub.utils import _http, _xet

show_progress()
_http.time = file_download.time = types.SimpleNamespace(sleep=lambda s: time.sleep(s / 300))
for line in sys.stdin:
    _xet.XET_CONNECTION_INFO_CACHE.clear()
    HfFileSystem.clear_instance_cache()
    constants.HF_HUB_DISABLE_XET, repo_id = json.loads(line)
    print(sft.run("quick.yaml", repo_id=repo_id).model_dump_json(), flush=True)
"""


class Nights(ExitStack):
    def __init__(self, folder, model):
        super().__init__()
        self.hub, self.web, self.webhook = map(self.enter_context, (Hub(), Web(), Webhook()))
        self.user = User(folder, HF_HOME=str(folder / "hf"), **self.hub.environment, **IMPATIENT)
        self.user.environment |= self.webhook.environment
        self._count, self.log = count(), folder / "nights.log"
        self.hub.put("models", "owner/base", {f.name: f.read_bytes() for f in model.iterdir()})
        rows = pd.DataFrame(graded(150))
        files = {"README.md": b"Rows.", "data/train-0.parquet": rows[:100].to_parquet()}
        self.hub.put("datasets", "owner/rows", files)
        self.web.files["more.jsonl"] = rows[100:].to_json(orient="records", lines=True).encode()

    def boot(self):
        data = {"path": ["owner/rows", self.web.signed("more.jsonl")]}
        sources = {"schedule": None, "model": {"name": "owner/base"}, "data": data}
        server = self.user.serve(self.user.recipe("quick", **merge(QUICK, sources)))
        self.callback(lambda: (server.terminate(), server.wait()))
        log = self.enter_context(self.log.open("w"))
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": log}
        self._python = self.enter_context(self.user.start("python", "-c", _NIGHTS, **pipes))
        self.callback(self._python.kill)
        self.undisturbed = self.run()
        assert self.undisturbed["champion_moved"], self.undisturbed["error"]

    def run(self, by_lfs=False):
        """The record of a night that starts with nothing fetched."""
        shutil.rmtree(self.user.folder / "hf", ignore_errors=True)
        for kind in ("download", "tokenizer", "weights"):
            shutil.rmtree(self.user.home / "outputs" / kind, ignore_errors=True)
        self.repo = f"owner/night-{next(self._count)}"
        self.hub.put("models", self.repo, {"README.md": b"---\nlicense: mit\n---\n"}).private = True
        print(json.dumps([by_lfs, self.repo]), file=self._python.stdin, flush=True)
        line = self._python.stdout.readline()
        assert line, self.log.read_text()[-3000:]
        return json.loads(line)
