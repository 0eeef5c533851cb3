"""Generation through an OpenAI-compatible server, such as vLLM."""

import json
import os
import resource
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import chain
from pathlib import Path

import httpx

from sft_core.base.private_urls import revealed
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE, redact_logs
from sft_core.inference.completions import CompletionClient, Server
from sft_core.inference.generation import GenerationJob, Prompt, unfinished
from sft_core.inference.local_server import started
from sft_core.model.folder import add_tokenizer
from sft_core.remote import policy
from sft_core.store.samples import opened_bank
from sft_core.text.endings import end_ids
from sft_core.text.profile import GENERATION_CONFIG

# vLLM runs up to 1,024 on a large GPU. A request's sequences all count until its last has ended.
_SEQUENCES_ON_A_DEVICE = 2 * 1024
_OTHER_OPEN_FILES = 256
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
        sequences = _SEQUENCES_ON_A_DEVICE * job.model.runtime.processes
        connections = _allow_connections(sequences)
        with _connected(job, server, model) as connect:
            completions = CompletionClient(job, server, connect, model, sequences, connections)
            completions.complete_all(chain([first], wanted), bank)


def _allow_connections(wanted: int) -> int:
    """Raise this process's limit on open files, which is often 1,024. Returns how many
    connections it then allows."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    limit = max(soft, min(wanted + _OTHER_OPEN_FILES, hard))
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
    return max(1, min(wanted, limit - _OTHER_OPEN_FILES))


@contextmanager
def _connected(
    job: GenerationJob, server: Server, model: str
) -> Iterator[Callable[[], httpx.AsyncClient]]:
    """Yields a maker of clients, one for each request. A shared client would look through all of
    its connections whenever a request starts or ends."""
    own_key = os.environ.get(ENDPOINT_KEY_VARIABLE, "").strip()
    redact_logs("httpx")
    with (
        nullcontext((revealed(server.endpoint), own_key))
        if server.endpoint
        else started(job, server, model, own_key)
    ) as (address, key):
        yield partial(
            httpx.AsyncClient,
            base_url=address.partition("?")[0].rstrip("/").removesuffix("/v1"),
            params=address.partition("?")[2],
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(policy.timeout(), read=None),
            verify=httpx.create_ssl_context(),
            trust_env=bool(server.endpoint),
        )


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
