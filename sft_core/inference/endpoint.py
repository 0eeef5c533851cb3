"""Generation through an OpenAI-compatible server, such as vLLM."""

import json
import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from itertools import chain
from pathlib import Path

import httpx

from sft_core.base.errors import BadInput, Failure
from sft_core.base.private_urls import revealed
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE, redact_logs
from sft_core.host.devices import reserved
from sft_core.host.hardware import visible_gpus_env
from sft_core.host.processes import free_port, guarded, last_lines
from sft_core.inference.completions import CompletionClient, Server
from sft_core.inference.generation import GenerationJob, Prompt, unfinished
from sft_core.model.folder import add_tokenizer
from sft_core.remote import policy
from sft_core.store.samples import opened_bank
from sft_core.text.endings import end_ids
from sft_core.text.profile import GENERATION_CONFIG

_AT_ONCE_ON_A_DEVICE = 64
_START_SECONDS = 1800
# Nothing comes until a whole solution is written. By default, this makes an hour.
_TIMEOUTS_FOR_AN_ANSWER = 30
# Servers take what a request leaves out from the model's generation config, and not all of them
# let a request set it. So the config says what our own sampler does.
_PLAIN_SAMPLING = {"do_sample": True, "repetition_penalty": 1.0}


def generate_by_server(job: GenerationJob, server: Server, prompts: Iterable[Prompt]) -> None:
    """Add the samples that the job's bank lacks. If there are none, no server is started."""
    with opened_bank(job.bank_file) as bank:
        wanted = unfinished(job, bank, prompts)
        if not (first := next(wanted, None)):
            return
        model = server.model_name or str(_whole_model(job))
        at_once = _AT_ONCE_ON_A_DEVICE * job.model.runtime.processes
        with _connected(job, server, model, at_once) as client:
            completions = CompletionClient(job, server, client, model)
            completions.complete_all(chain([first], wanted), bank, at_once)


def server_command(section: str, serve: str) -> list[str]:
    """The words of a `serve` command, whose program must be there to run."""
    program, *_ = words = shlex.split(serve)
    if shutil.which(program, path=_path()):
        return words
    if Path(program).is_file():
        raise BadInput(f"{section}.serve: {program} is not executable. Run chmod +x on it.")
    advice = " To set a variable, start with `env`." if "=" in program else ""
    raise BadInput(
        f"{section}.serve: there is no program {program}, on the PATH or beside the recipe.{advice}"
    )


def _path() -> str:
    return os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])


@contextmanager
def _connected(
    job: GenerationJob, server: Server, model: str, at_once: int
) -> Iterator[httpx.Client]:
    key, timeout = os.environ.get(ENDPOINT_KEY_VARIABLE, "").strip(), policy.timeout()
    redact_logs("httpx")
    with (
        nullcontext(revealed(server.endpoint))
        if server.endpoint
        else _started(job, server, model) as address,
        httpx.Client(
            base_url=address.partition("?")[0].rstrip("/").removesuffix("/v1"),
            params=address.partition("?")[2],
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(timeout, read=_TIMEOUTS_FOR_AN_ANSWER * timeout),
            limits=httpx.Limits(max_connections=at_once),
            trust_env=bool(server.endpoint),
        ) as client,
    ):
        yield client


def _whole_model(job: GenerationJob) -> Path:
    folder = job.work / "model"
    shutil.rmtree(folder, ignore_errors=True)
    add_tokenizer(folder, job.model.tokenizer)
    config = {"top_k": job.sampling.top_k or 0, "eos_token_id": end_ids(job.model.tokenizer)}
    (folder / GENERATION_CONFIG).write_text(json.dumps(_PLAIN_SAMPLING | config))
    for file in job.model.weights.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    return folder


@contextmanager
def _started(job: GenerationJob, server: Server, folder: str) -> Iterator[str]:
    port, log_file, runtime = free_port(), job.work / "server.log", job.model.runtime
    command = server_command(server.section, server.serve or "")
    for name, value in {"model": folder, "port": port, "gpus": runtime.processes}.items():
        command = [word.replace(f"{{{name}}}", str(value)) for word in command]
    with reserved(runtime.home, runtime.nodes) as [node]:
        environment = visible_gpus_env(list(node.slots) if runtime.cuda else []) | {"PATH": _path()}
        with guarded(command, environment, log_file) as process:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
            while not _is_up(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    logged = last_lines(log_file)
                    raise Failure(f"{server.section}.serve started no server:\n{logged}")
                time.sleep(0.5)
            yield url


def _is_up(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/v1/models", trust_env=False).status_code != 503
    return False
