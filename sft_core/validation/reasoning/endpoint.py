"""Generation through an OpenAI-compatible server, which gets a folder with the whole model."""

import os
import shlex
import shutil
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path

import httpx
from tokenizers import Tokenizer

from sft_core.devices import reserved
from sft_core.errors import BadInput, Failure, Transient
from sft_core.model.generation import Completion, GenerationJob, finished, in_order, note_finished
from sft_core.model.sharding import seeing_only
from sft_core.processes import free_port, guarded, last_lines
from sft_core.release.export import add_tokenizer
from sft_core.settings import ReasoningSettings
from sft_core.text.profile import Profile

KEY_VARIABLE = "SFT_ENDPOINT_KEY"

_AT_ONCE = 64
_START_SECONDS = 1800
_ANSWER_SECONDS = 3600


def generate_by_server(job: GenerationJob, settings: ReasoningSettings) -> list[Completion]:
    folder, done = _whole_model(job), finished(job.work)
    key = os.environ.get(KEY_VARIABLE)
    with (
        nullcontext(settings.endpoint)
        if settings.endpoint
        else _server(job, settings, folder) as url,
        httpx.Client(
            base_url=url.rstrip("/").removesuffix("/v1"),
            headers={"Authorization": f"Bearer {key}"} if key else {},
            timeout=httpx.Timeout(_ANSWER_SECONDS, connect=30),
            trust_env=bool(settings.endpoint),
        ) as client,
    ):
        asker, pool = _Asker(job, client, folder), ThreadPoolExecutor(_AT_ONCE)
        try:
            indices = [index for index in range(len(job.prompts)) if index not in done]
            for future in as_completed([pool.submit(asker.complete, each) for each in indices]):
                note_finished(job.work, [future.result()])
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
    return in_order(job.work)


class _Asker:
    def __init__(self, job: GenerationJob, client: httpx.Client, folder: Path) -> None:
        self._job, self._client, self._model = job, client, str(folder)
        self._profile = Profile.read(job.tokenizer)
        self._tokenizer = Tokenizer.from_file(str(job.tokenizer / "tokenizer.json"))

    def complete(self, index: int) -> Completion:
        ids, sampling, bos = self._job.prompts[index], self._job.sampling, self._profile.first_ids
        room = (self._profile.max_length or len(ids) + sampling.max_tokens) - len(ids)
        # Not every server takes ids. Each puts the tokenizer's BOS before a text.
        ids = ids[len(bos) :] if tuple(ids[: len(bos)]) == bos else ids
        request = {
            **({"stop": sampling.stop} if sampling.stop else {}),
            "model": self._model,
            "prompt": self._tokenizer.decode(ids, skip_special_tokens=False),
            "max_tokens": max(1, min(sampling.max_tokens, room)),
            "temperature": sampling.temperature,
            "top_p": sampling.top_p,
            "seed": index,
        }
        try:
            response = self._client.post("/v1/completions", json=request)
        except httpx.TransportError as error:
            raise Transient(
                f"validation.reasoning: the server did not answer ({error!r})"
            ) from None
        if not response.is_success:
            kind = Transient if response.status_code in (429, 502, 503, 504) else Failure
            raise kind(
                f"validation.reasoning: the server answered {response.status_code} for the model "
                f"{self._model}: {response.text[:300]}"
            )
        answer = response.json()
        # Or a server that holds one model would pass off its answers as those of both.
        if not str(answer.get("model")).startswith(self._model):
            raise BadInput(
                f"validation.reasoning: the server answered as {answer.get('model')}, when it was "
                f"asked for {self._model}. Use `serve`, which starts one for each model."
            )
        [choice] = answer["choices"]
        return Completion(
            index=index,
            text=choice["text"],
            tokens=answer["usage"]["completion_tokens"],
            cut_off=choice["finish_reason"] == "length",
        )


def _whole_model(job: GenerationJob) -> Path:
    folder = job.work / "model"
    shutil.rmtree(folder, ignore_errors=True)
    add_tokenizer(folder, job.tokenizer)
    for file in job.weights.iterdir():
        if not (folder / file.name).exists():
            (folder / file.name).symlink_to(file.resolve())
    return folder


@contextmanager
def _server(job: GenerationJob, settings: ReasoningSettings, folder: Path) -> Iterator[str]:
    port, log_file, runtime = free_port(), job.work / "server.log", job.runtime
    words = shlex.split(settings.serve or "")
    command = [word.replace("{model}", str(folder)).replace("{port}", str(port)) for word in words]
    path = os.pathsep.join([os.environ.get("PATH", ""), str(Path(sys.executable).parent)])
    with reserved(runtime.home, runtime.nodes) as [node]:
        environment = seeing_only(list(node.slots) if runtime.cuda else []) | {"PATH": path}
        with guarded(command, environment, log_file) as process:
            url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + _START_SECONDS
            while not _is_up(url):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise Failure(
                        f"validation.reasoning.serve started no server:\n{last_lines(log_file)}"
                    )
                time.sleep(0.5)
            yield url


def _is_up(url: str) -> bool:
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/v1/models", trust_env=False).status_code != 503
    return False
