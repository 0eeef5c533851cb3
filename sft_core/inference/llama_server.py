"""`LlamaServer`: an engine for a GGUF file, which is llama.cpp's own server.

A replica uses it in place of an `Engine`, so a GGUF is scored, probed and calibrated by the very
jobs that its original is.
"""

import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import cache, partial
from queue import SimpleQueue
from random import Random
from typing import Any

import httpx
import numpy as np
from scipy.special import softmax

from sft_core.base.errors import BadInput, Failure, Transient
from sft_core.data.example import Message
from sft_core.host.hardware import threads_for
from sft_core.host.processes import guarded, last_lines, scratch_folder
from sft_core.host.watchdog import heartbeat
from sft_core.inference.interface import Losses, Prompt, Sampling, Sequences
from sft_core.model.spec import ModelSpec
from sft_core.store.samples import Sample
from sft_core.text.profile import Profile, load_tokenizer
from sft_core.text.turns import end_ids

SERVER, QUANTIZER = "llama-server", "llama-quantize"
INSTALL = "Put llama.cpp on the PATH. One way: conda install -c conda-forge llama.cpp"

_SLOTS, _LEAST_CONTEXT = 4, 512
# The likeliest tokens come with each answer, so that No costs no request after Yes.
_ALSO_LISTED = 8
_SAMPLED_FROM = 512
_FORCE = 1e4
# The server gives the logarithm of a float32, and none is below this.
_LEAST_LOG_PROBABILITY = -104.0
# By default it keeps keys and values in 16 bits, and users of other types run it so.
_IN_FULL_PRECISION = ("--cache-type-k", "f32", "--cache-type-v", "f32", "--flash-attn", "off")


def program(name: str) -> str:
    if not (path := shutil.which(name)):
        raise BadInput(f"A GGUF file needs {name}, which is not installed. {INSTALL}")
    return path


def llama_cpp_version() -> str:
    return _version_of(program(SERVER))


@cache
def _version_of(server: str) -> str:
    said = subprocess.run([server, "--version"], capture_output=True, text=True, errors="replace")
    if not (found := re.search(r"^version: (.+)", said.stderr + said.stdout, re.MULTILINE)):
        raise Failure(f"{server} does not run: {said.stderr.strip()[-300:]}")
    return found[1]


class LlamaServer(ExitStack):
    """It starts when it is first needed, with room for the longest row so far. It listens on a
    socket in a private folder, where nobody else can reach it."""

    def __init__(self, spec: ModelSpec) -> None:
        super().__init__()
        self._spec, self._context = spec, 0
        self._tokenizer = load_tokenizer(spec.tokenizer)

    def check_vocabulary(self, ids: np.ndarray) -> None:
        """The server refuses an id that it lacks."""

    def plain_because(self, ids: np.ndarray, longest: int) -> str:
        self._make_room(longest)
        return f"{SERVER} runs it"

    def tokenize(self, text: str) -> list[int]:
        """As a prompt of the server's is."""
        self._make_room(0)
        asked = {"content": text, "add_special": True, "parse_special": True}
        return self._post("/tokenize", asked)["tokens"]

    def chat_prompt(self, messages: list[Message]) -> str:
        self._make_room(0)
        return self._post("/apply-template", {"messages": messages})["prompt"]

    def losses(
        self,
        rows: Sequence[Sequences],
        in_float32: bool = False,
        plain: bool = False,
        on_batch: Callable[[int], None] | None = None,
    ) -> Losses:
        lengths = [len(each.ids) for row in rows for each in row]
        self._make_room(max(lengths))
        found = []
        for losses in self._in_slots(self._losses_of, rows):
            found.append(losses)
            if on_batch:
                on_batch(1)
        return Losses(found, sum(lengths))

    def generate(
        self, prompts: Sequence[Prompt], sampling: Sampling, save: Callable[[list[Sample]], None]
    ) -> None:
        """A token at a time, as the server fails on a text that ends in half a character."""
        assert sampling == Sampling(
            max_tokens=sampling.max_tokens, temperature=sampling.temperature
        )
        profile, ends = Profile.read(self._spec.tokenizer), end_ids(self._spec.tokenizer)
        room = partial(sampling.room_after, profile=profile)
        self._make_room(max(len(each.ids) + room(each) for each in prompts))

        def write(asked: tuple[Prompt, int], slot: int) -> Sample:
            (prompt, number), tokens = asked, list[int]()
            random, heat = Random(sampling.seed_of(prompt, number)), sampling.temperature
            while len(tokens) < room(prompt) and not (tokens and tokens[-1] in ends):
                found = self._next_tokens(prompt.ids + tokens, _SAMPLED_FROM if heat else 1, slot)
                if heat:
                    weights = softmax(np.array(list(found.values())) / heat)
                    tokens += random.choices(list(found), weights)
                else:
                    tokens.append(max(found, key=found.__getitem__))
            has_end = tokens[-1] in ends
            text = sampling.text_of(tokens[: len(tokens) - has_end], prompt, self._tokenizer)
            return Sample(prompt.key, number, text, len(tokens), cut_off=not has_end)

        for sample in self._in_slots(write, [(it, n) for it in prompts for n in it.numbers]):
            save([sample])

    def _losses_of(self, row: Sequences, slot: int) -> np.ndarray:
        """The server cannot score a given text. So each target is a request, of whose prompt the
        slot has all but the last token already."""
        known: dict[int, dict[int, float]] = {}
        losses = np.zeros(len(row))
        for index, (ids, targets) in enumerate(row):
            for at in targets.tolist():
                token, after = int(ids[at]), known.setdefault(hash(ids[:at].tobytes()), {})
                if token not in after:
                    after |= self._log_probabilities(ids[:at].tolist(), token, slot)
                losses[index] -= max(after[token], _LEAST_LOG_PROBABILITY)
        return losses

    def _log_probabilities(self, prompt: list[int], token: int, slot: int) -> dict[int, float]:
        """Of this next token, and some others. The server cannot write part of a character, which
        has to be found in an ever longer list."""
        if "\N{REPLACEMENT CHARACTER}" not in self._tokenizer.decode([token]):
            return self._next_tokens(prompt, _ALSO_LISTED, slot, token)
        every = 2 * self._tokenizer.get_vocab_size()  # A model may have embeddings to spare.
        for count in (_ALSO_LISTED, _SAMPLED_FROM, every):
            if token in (found := self._next_tokens(prompt, count, slot)):
                return found
        raise Failure(f"{SERVER} gives no probability for the token {token}.")

    def _next_tokens(
        self, prompt: list[int], count: int, slot: int, also: int | None = None
    ) -> dict[int, float]:
        """The log-probabilities of the likeliest tokens, and of `also`. A bias makes the server
        write that one, and it reports them all as they were without the bias."""
        written = self._tokenizer.token_to_id("a") if also is None else also
        asked = {"prompt": prompt, "n_predict": 1, "id_slot": slot, "cache_prompt": True}
        asked |= {"n_probs": count, "logit_bias": [[written, _FORCE]], "temperature": 0}
        [step] = self._post("/completion", asked)["completion_probabilities"]
        found = {each["id"]: each["logprob"] for each in (step, *step["top_logprobs"])}
        if None in found.values() or written not in found:
            raise Failure(f"Under {SERVER}, the model gives logits that are not numbers.")
        return found

    def _in_slots(self, work: Callable[[Any, int], Any], items: Sequence[Any]) -> Iterator[Any]:
        free: SimpleQueue[int] = SimpleQueue()
        for slot in range(_SLOTS):
            free.put(slot)

        def in_a_slot(item: Any) -> Any:
            try:
                return work(item, slot := free.get())
            finally:
                free.put(slot)

        with ThreadPoolExecutor(_SLOTS) as threads:
            yield from threads.map(in_a_slot, items)

    def _post(self, route: str, body: dict[str, Any]) -> dict[str, Any]:
        try:
            reply = self._client.post(route, json=body)
        except httpx.TransportError:
            raise Transient(f"{SERVER} died. Its log ends:\n{last_lines(self._log)}") from None
        if not reply.is_success:
            raise Failure(f"{SERVER} refuses a held-out row: {reply.text[:400]}")
        heartbeat()
        return reply.json()

    def _make_room(self, tokens: int) -> None:
        if self._context > tokens:
            return
        self.close()
        self._context = max(_LEAST_CONTEXT, tokens + 2)
        folder, file = self.enter_context(scratch_folder()), self._spec.gguf
        assert file
        self._log, socket = folder / "server.log", str(folder / "server.sock")
        command = [program(SERVER), "--model", str(file), "--host", socket, "--jinja"]
        command += ["--parallel", str(_SLOTS), "--ctx-size", str(_SLOTS * self._context)]
        command += ["--cache-ram", "0", "--threads", threads_for(1)["OMP_NUM_THREADS"]]
        command += _IN_FULL_PRECISION if file.stem.endswith("-F32") else ()
        key = secrets.token_hex()  # In place of any that the user has set for another server.
        process = self.enter_context(guarded(command, {"LLAMA_API_KEY": key}, self._log))
        self._client = httpx.Client(
            transport=httpx.HTTPTransport(uds=socket, verify=False),
            base_url="http://llama",
            headers={"Authorization": f"Bearer {key}"},
            timeout=None,  # `train.stall_minutes` ends a job that hangs.
        )
        self.enter_context(self._client)
        while process.poll() is None:
            with suppress(httpx.TransportError):
                if self._client.get("/health").is_success:
                    return
            time.sleep(0.05)
        raise Failure(f"{SERVER} does not load {file.name}:\n{last_lines(self._log)}")
