"""Generation through an OpenAI-compatible server, such as vLLM.

The server is a running `endpoint`, or is started by a recipe's `serve` command: on the run's
devices, in the command's own Python environment, and for this host alone.
"""

import json
import os
import resource
import secrets
import shlex
import shutil
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from ipaddress import ip_address
from itertools import chain, pairwise
from pathlib import Path

import httpx
import psutil

from sft_core.base.errors import BadInput, Failure, Unavailable
from sft_core.base.private_urls import revealed
from sft_core.base.redaction import key_in
from sft_core.host.devices import reserved
from sft_core.host.hardware import visible_gpus_env
from sft_core.host.processes import free_port, guarded, last_lines
from sft_core.inference.chat import ChatClient
from sft_core.inference.completions import CompletionClient
from sft_core.inference.interface import Prompt
from sft_core.inference.jobs import GenerationJob, unfinished
from sft_core.inference.requests import (
    Connect,
    GenerationClient,
    RequestLimit,
    ServerSettings,
    connecting,
)
from sft_core.model.folder import add_tokenizer
from sft_core.store.samples import opened_bank
from sft_core.text.profile import GENERATION_CONFIG
from sft_core.text.turns import end_ids

# vLLM runs up to 1,024 on a large GPU. A request's sequences all count until its last has ended.
_SEQUENCES_ON_A_DEVICE = 2 * 1024
_OTHER_OPEN_FILES = 256
# Servers take what a request leaves out from the model's generation config, and not all of them
# let a request set it. So the config says what our own sampler does.
_PLAIN_SAMPLING = {"do_sample": True, "repetition_penalty": 1.0}

_LOOPBACK = "127.0.0.1"
_START_SECONDS = 1800
# Time to give back what a kill would leave, such as shared memory or a container.
_GRACE_SECONDS = 10
# Where vLLM's and torch's own processes look for one another, unless the user has set these.
_AMONG_WORKERS = {"VLLM_HOST_IP": _LOOPBACK, "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
# From which vLLM and llama-server read the key that a request must have.
_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY")
_OWN_ENVIRONMENT = (
    "Install a server such as vLLM in an environment of its own, as its pins would break sft's, "
    "and give its path."
)


def generate_by_server(
    job: GenerationJob, server: ServerSettings, prompts: Iterable[Prompt]
) -> None:
    """Add the samples that the job's bank lacks. If there are none, no server is started."""
    with opened_bank(job.bank_file) as bank:
        wanted = unfinished(job, bank, prompts)
        if not (first := next(wanted, None)):
            return
        model = server.model_name or str(_whole_model(job))
        sequences = _SEQUENCES_ON_A_DEVICE * job.model.runtime.processes
        connections = _allow_connections(sequences)
        with _connected(job, server, model) as connect:
            client: GenerationClient
            if server.api == "chat":
                window = RequestLimit(sequences, connections, connections) if server.serve else None
                client = ChatClient(server, connect, model, job.sampling, window)
            else:
                client = CompletionClient(job, server, connect, model, sequences, connections)
            client.complete_all(chain([first], wanted), bank, job.goal)


def _allow_connections(wanted: int) -> int:
    """Raise this process's limit on open files, which is often 1,024. Returns how many
    connections it then allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(wanted + _OTHER_OPEN_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(1, min(wanted, limit - _OTHER_OPEN_FILES))


@contextmanager
def _connected(job: GenerationJob, server: ServerSettings, model: str) -> Iterator[Connect]:
    own_key = key_in(server.key_env)
    with (
        nullcontext((revealed(server.endpoint), own_key))
        if server.endpoint
        else started(job, server, model, own_key)
    ) as (address, key):
        yield connecting(address, key, is_endpoint=bool(server.endpoint))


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


def server_command(section: str, serve: str) -> list[str]:
    """The words of a `serve` command, whose program must be there to run."""
    program, *_ = words = shlex.split(serve)
    if not shutil.which(program, path=_path()):
        if Path(program).is_file():
            raise BadInput(f"{section}.serve: {program} is not executable. Run chmod +x on it.")
        advice = "To set a variable, start with `env`." if "=" in program else _OWN_ENVIRONMENT
        raise BadInput(
            f"{section}.serve: there is no program {program}, on the PATH or beside the recipe. "
            f"{advice}"
        )
    if "{port}" not in serve:
        raise BadInput(f"{section}.serve must say where to listen. Add --port {{port}}.")
    return _on_loopback(words)


@contextmanager
def started(
    job: GenerationJob, server: ServerSettings, folder: str, key: str
) -> Iterator[tuple[str, str]]:
    """Yields the server's URL and its key, which is made up unless the user has given one."""
    port, log_file, runtime = free_port(), job.work / "server.log", job.model.runtime
    command, key = server_command(server.section, server.serve or ""), key or secrets.token_hex()
    for name, value in {"model": folder, "port": port, "gpus": runtime.processes}.items():
        command = [word.replace(f"{{{name}}}", str(value)) for word in command]
    environment = _environment(command) | dict.fromkeys(_KEY_VARIABLES, key)
    with reserved(runtime.home, runtime.nodes) as [node]:
        environment |= visible_gpus_env(list(node.slots) if runtime.cuda else [])
        with guarded(command, environment, log_file, _GRACE_SECONDS, adopts=True) as process:
            url, deadline = f"http://{_LOOPBACK}:{port}", time.monotonic() + _START_SECONDS
            while not _is_up(server.section, url, port, key):
                if process.poll() is not None or time.monotonic() > deadline:
                    logged = last_lines(log_file)
                    raise Failure(f"{server.section}.serve started no server:\n{logged}")
                time.sleep(0.5)
            try:
                yield url, key
            except Unavailable as failure:
                raise Unavailable(f"{failure} Its log ends:\n{last_lines(log_file)}") from None


def _on_loopback(words: list[str]) -> list[str]:
    """The command with loopback as its `--host`, if it is known to take one. vLLM does, and by
    default listens on every interface."""
    if sum("{port}" in word for word in words) > 1 or not (
        "--port={port}" in words or ("--port", "{port}") in pairwise(words)
    ):
        return words  # It is a script, or forwards the port to a container with its own addresses.
    is_vllm = any(
        (Path(word).name, after) == ("vllm", "serve") or word.startswith("vllm.entrypoints.")
        for word, after in pairwise(words)
    )
    others = [
        word
        for before, word in pairwise(["", *words])
        if "--host" not in (before, word.partition("=")[0])
    ]
    return [*others, "--host", _LOOPBACK] if is_vllm or others != words else words


def _is_up(section: str, url: str, port: int, key: str) -> bool:
    """Raises as soon as anything listens on the port at an address that other hosts can reach."""
    headers = {"Authorization": f"Bearer {key}"}
    try:
        is_up = httpx.get(f"{url}/v1/models", headers=headers, trust_env=False).status_code != 503
    except httpx.TransportError:
        is_up = False
    for each in psutil.net_connections("tcp"):
        if each.status == psutil.CONN_LISTEN and each.laddr and each.laddr.port == port:
            address = ip_address(each.laddr.ip)
            if not (getattr(address, "ipv4_mapped", None) or address).is_loopback:
                raise BadInput(
                    f"{section}.serve: the server listened on {address}, where other hosts could "
                    f"use it, so it was stopped. Make it listen on {_LOOPBACK}: most take --host "
                    f"{_LOOPBACK}, and docker takes -p {_LOOPBACK}:{{port}}:8000."
                )
    return is_up


def _environment(command: list[str]) -> dict[str, str]:
    """What to change in our variables. A program of another Python environment finds its own tools
    first, as vLLM must find ninja, and none of our packages and libraries, such as cuDNN."""
    changes = {name: os.environ.get(name, value) for name, value in _AMONG_WORKERS.items()}
    changes |= {"PATH": _path(), "PYTHONSAFEPATH": ""}  # A script may import what is beside it.
    theirs, ours = next(filter(None, map(_prefix_of, command)), None), Path(sys.prefix).resolve()
    if not theirs or theirs == ours:
        return changes

    def is_ours(entry: str) -> bool:
        folder = Path(entry).resolve()
        return folder.is_relative_to(ours) and not folder.is_relative_to(theirs)

    for name in os.environ.keys() & {"PYTHONPATH", "LD_LIBRARY_PATH"}:
        if _is_environment(ours):  # And not /usr, which has the driver.
            entries = os.environ[name].split(os.pathsep)
            changes[name] = os.pathsep.join(each for each in entries if not is_ours(each))
    path = os.pathsep.join([str(theirs / "bin"), changes["PATH"]])
    return changes | {"PATH": path, "VIRTUAL_ENV": str(theirs)}


def _prefix_of(word: str) -> Path | None:
    """The Python environment that has this program, or the one that it is a link to."""
    if not (program := shutil.which(word, path=_path())):
        return None
    folders = (each.parent.parent.resolve() for each in (Path(program), Path(program).resolve()))
    return next(filter(_is_environment, folders), None)


def _is_environment(folder: Path) -> bool:
    return (folder / "pyvenv.cfg").exists() or (folder / "conda-meta").exists()


def _path() -> str:
    return os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
