"""Someone's own Prefect server, on PostgreSQL, with a process worker."""

import os
import re
import shutil
import subprocess
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from sft_core.config.layers import merge
from sft_core.config.steps import STEPS
from sft_core.host.processes import free_port
from tests.support.commands import QUICK, User, ran, wait_for
from tests.support.rows import graded, write_jsonl

INITDB = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"), default="")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not INITDB, reason="needs PostgreSQL")]


@pytest.fixture
def port():
    """That of a new PostgreSQL, which refuses to run as root."""
    owner, port = "postgres" if os.geteuid() == 0 else None, free_port()
    with TemporaryDirectory() as folder:
        if owner:
            shutil.chown(folder, owner)

        def call(program, *arguments):
            command = [Path(INITDB).resolve().with_name(program), "-D", folder, *arguments]
            subprocess.run(command, user=owner, cwd=folder, check=True, stdout=subprocess.DEVNULL)

        call("initdb", "--auth=trust", "--username=prefect", "--encoding=UTF8")
        call("pg_ctl", "-o", f"-h 127.0.0.1 -p {port} -k {folder}", "start")
        yield port
        call("pg_ctl", "-m", "immediate", "stop")


def test_a_process_worker_runs_the_deployment_from_a_pool(tmp_path, model_folder, port):
    user, api = User(tmp_path), free_port()
    user.environment |= {"PREFECT_API_URL": f"http://127.0.0.1:{api}/api"}
    database = f"postgresql+asyncpg://prefect@127.0.0.1:{port}/postgres"
    operator = User(tmp_path, PREFECT_API_URL=user.environment["PREFECT_API_URL"])
    del operator.environment["SFT_HOME"]  # The deployment has to bring it.
    operator.environment |= {
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": database,
        "PREFECT_SERVER_ANALYTICS_ENABLED": "false",
        "PREFECT_SERVER_UI_ENABLED": "false",
    }
    write_jsonl(tmp_path / "graded.jsonl", graded(150))
    (tmp_path / "tasks.py").write_text("raise SystemExit('the tasks.py of the user')")
    sources = {"model": {"name": str(model_folder())}, "data": {"path": "none.jsonl"}}
    recipe = user.recipe("quick", **merge(QUICK, sources))

    with ExitStack() as stack:

        def background(*arguments):
            process = stack.enter_context(operator.start("prefect", *arguments))
            stack.callback(process.kill)

        background("server", "start", "--host", "127.0.0.1", "--port", api)
        wait_for(lambda: "no work pool" in user.sft("deploy", "--pool", "gpus", status=None).stderr)
        operator.call("prefect", "work-pool", "create", "--type", "process", "gpus")
        assert "sft/quick" in user.sft("deploy", recipe, "--pool", "gpus").stdout
        background("worker", "start", "--pool", "gpus")
        run = ("deployment", "run", "sft/quick", "-p", "data=graded.jsonl", "--watch")
        run_id = re.search(r"UUID: (\S+)", user.call("prefect", *run).stdout)[1]

    assert ran(user.json("show", run_id)) == list(STEPS)
    assert not list(tmp_path.rglob("prefect.db"))
