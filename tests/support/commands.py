"""The commands, as a user runs them."""

import json
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import time
from contextlib import chdir, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch
from uuid import uuid4

import httpx
import psutil
from typer import Typer
from typer.testing import CliRunner

from deployments import cli
from sft_core.host.processes import free_port
from sft_core.store.home import Home
from sft_core.store.runs import all_runs

BIN = Path(sys.executable).parent

# Enough for a tiny model to learn `rows.graded`, in a few seconds.
QUICK = {
    "model": {"dtype": "float32"},
    "data": {
        "holdout": 0.4,
        "prompt_template": "{{ question }}\n{{ solution }}",
        "responses": ["No", "Yes"],
    },
    "lora": {"rank": 8, "alpha": 32, "dropout": 0, "modules": "all-linear"},
    "train": {"max_steps": 60, "batch_size": 8, "learning_rate": 1e-2, "save_steps": 20},
}


def invoke(*arguments):
    """A subcommand in this process, whose logging stays as it is. Its errors are raised."""
    app = Typer()
    app.registered_commands = cli.app.registered_commands
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def heed_ctrl_c():
    """A `preexec_fn`. A shell's background job ignores Ctrl-C, and hands that down."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def wait_for(condition, seconds=240, every=0.2):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "gave up waiting"
        time.sleep(every)
    return result


def statuses(record):
    return {step["name"]: step["status"] for step in record["steps"]}


def ran(record):
    return [name for name, status in statuses(record).items() if status == "ran"]


def copy_of_source(folder):
    """For a test to change, and to put on `PYTHONPATH`."""
    for package in ("sft", "sft_core", "tasks", "flows", "deployments"):
        shutil.copytree(Path(cli.__file__).parents[1] / package, folder / package)
    return folder


class User:
    """Someone with a folder, an SFT_HOME, and no Prefect settings of their own."""

    def __init__(self, folder, **environment):
        self.folder, self.home = folder, folder / "home"
        self.bin = BIN
        own = {name: value for name, value in os.environ.items() if not name.startswith("PREFECT_")}
        self.environment = own | {
            "SFT_HOME": str(self.home),
            "PREFECT_HOME": str(folder / "own-prefect"),
            "DO_NOT_TRACK": "1",
            **environment,
        }

    def processes(self, *words):
        """The living ones that have this user's SFT_HOME, and all these words in their command."""
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                command = " ".join(process.cmdline())
                ours = process.environ().get("SFT_HOME") == str(self.home)
                found += [process] * (ours and all(word in command for word in words))
        return found

    def records(self):
        """Newest first, without the time that a command takes."""
        return all_runs(Home(self.home))

    def start(self, program, *arguments, **options):
        command = [self.bin / program, *map(str, arguments)]
        return subprocess.Popen(
            command, cwd=self.folder, env=self.environment, text=True, **options
        )

    def call(self, program, *arguments, status=0):
        process = self.start(program, *arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
        out, err = process.communicate()
        assert process.returncode == status or status is None, out + err
        return subprocess.CompletedProcess(arguments, process.returncode, out, err)

    def sft(self, *arguments, status=0):
        return self.call("sft", *arguments, status=status)

    def json(self, *arguments, status=0):
        return json.loads(self.sft(*arguments, "--json", status=status).stdout)

    def in_process(self, *arguments):
        """What a command prints, without its imports. For those that need no Prefect server."""
        with chdir(self.folder), patch.dict(os.environ, SFT_HOME=str(self.home)):
            result = invoke(*arguments)
        assert result.exit_code == 0, result.output
        return result.stdout

    def recipe(self, name, /, **settings):
        (self.folder / f"{name}.yaml").write_text(json.dumps({"extends": "cot-verify", **settings}))
        return f"{name}.yaml"

    def serve(self, *arguments):
        """`sft serve &`, then `eval "$(sft env)"`."""
        self.port, self.log = free_port(), self.folder / "serve.log"
        with self.log.open("a") as log:
            server = self.start(
                "sft", "serve", *arguments, "--port", self.port, stdout=log, stderr=log
            )
        lines = wait_for(lambda: self.sft("env", status=None).stdout or server.poll() is not None)
        assert server.poll() is None, self.log.read_text()
        self.exports = dict(shlex.split(line)[1].split("=", 1) for line in lines.splitlines())
        login = tuple(self.exports["PREFECT_API_AUTH_STRING"].split(":"))
        url = self.exports["PREFECT_API_URL"]
        self.api = httpx.Client(base_url=url, auth=login, timeout=60)
        return server

    @contextmanager
    def serving_model(self, *arguments):
        """`sft serve-model &`. The process gets a `url`, a `log` and a `client` with the key."""
        log = self.folder / f"serve-model-{uuid4().hex}.log"
        with log.open("w") as file:
            process = self.start("sft", "serve-model", *arguments, "--port", 0, stderr=file)
        try:
            wait_for(lambda: "http://" in log.read_text() or process.poll() is not None)
            assert process.poll() is None, log.read_text()
            process.url, process.log = re.search(r"http://\S+", log.read_text())[0], log
            key = self.environment.get("SFT_MODEL_KEY")
            headers = {"Authorization": f"Bearer {key}"} if key else {}
            with httpx.Client(base_url=process.url, headers=headers, timeout=120) as process.client:
                yield process
        finally:
            process.kill()
            process.wait()

    def set_state(self, run_id, kind):
        """What the UI's Retry and Cancel buttons send."""
        state = {"state": {"type": kind}, "force": kind == "SCHEDULED"}
        self.api.post(f"/flow_runs/{run_id}/set_state", json=state).raise_for_status()

    def state_of(self, run_id):
        return self.api.get(f"/flow_runs/{run_id}").json()["state"]["name"]

    def of_run(self, kind, run_id):
        """Its "artifacts" or its "logs"."""
        query = {kind: {"flow_run_id": {"any_": [run_id]}}}
        return self.api.post(f"/{kind}/filter", json=query).json()

    def finished_log(self, run_id, state):
        """The run's log, once the last line has reached the server."""

        def whole():
            lines = self.of_run("logs", run_id)
            ends = [each["message"] for each in lines if each["name"] == "prefect.flow_runs"]
            return any(each.startswith(f"Finished in state {state}") for each in ends) and lines

        return "\n".join(each["message"] for each in wait_for(whole, 30))

    def states_of(self, run_id):
        states = self.api.get("/flow_run_states/", params={"flow_run_id": run_id}).json()
        return [state["name"] for state in states]

    def task_runs(self, run_id, count):
        """The last `count`, in order, once the server has heard that they ended."""

        def ended():
            query = {"flow_runs": {"id": {"any_": [run_id]}}, "sort": "EXPECTED_START_TIME_ASC"}
            runs = self.api.post("/task_runs/filter", json=query).json()
            return len(runs) >= count and all(run["end_time"] for run in runs) and runs[-8:]

        return {run["name"]: run for run in wait_for(ended, 60)}
