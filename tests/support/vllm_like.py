"""Stands in for `vllm serve`, as its source has it: it takes every address unless it is given a
`--host`, asks for the key in VLLM_API_KEY, heeds `n`, and by default drops special tokens.

Whatever its address, its socket is tied to the loopback device, so no other host can reach it.
It writes the ids in VLLM_LIKE_IDS, or else describes itself. It answers nothing until it has had
VLLM_LIKE_BATCH sequences at once.
"""

import asyncio
import json
import os
import resource
import socket
import sys
from argparse import ArgumentParser
from pathlib import Path

from aiohttp import web
from tokenizers import Tokenizer


def installed_in(prefix):
    """Make a Python environment with this as its `vllm`."""
    (program := prefix / "bin/vllm").parent.mkdir(parents=True)
    (prefix / "pyvenv.cfg").touch()
    program.write_text(f'#!/bin/sh\nexec {sys.executable} -P {__file__} "$@"\n')
    program.chmod(0o755)
    return program


def main():
    parser = ArgumentParser()
    for name in ("command", "model", "--host", "--port", "--data-parallel-size"):
        parser.add_argument(name)
    options, key = parser.parse_args(), os.environ.get("VLLM_API_KEY")
    tokenizer = Tokenizer.from_file(str(Path(options.model, "tokenizer.json")))
    is_full, lacking = asyncio.Event(), int(os.environ.get("VLLM_LIKE_BATCH", 0))

    async def complete(call):
        nonlocal lacking
        if key and call.headers.get("Authorization") != f"Bearer {key}":
            raise web.HTTPUnauthorized
        request = await call.json()
        if (lacking := lacking - request.get("n", 1)) <= 0:
            is_full.set()
        await is_full.wait()
        if ids := json.loads(os.environ.get("VLLM_LIKE_IDS", "[]")):
            choice = {"text": tokenizer.decode(ids[:-1], request.get("skip_special_tokens", True))}
            if request.get("return_token_ids") and not os.environ.get("VLLM_LIKE_OLD"):
                prompt = tokenizer.encode(request["prompt"]).ids
                choice |= {"token_ids": ids, "prompt_token_ids": prompt}
        else:
            choice = {"text": json.dumps({"address": listener.getsockname()[0], **described()})}
        choices = [choice | {"finish_reason": "stop"}] * request.get("n", 1)
        return web.json_response({"model": options.model, "choices": choices})

    resource.setrlimit(resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE)[1:] * 2)
    listener = socket.socket()
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"lo")
    listener.bind((options.host or "", int(options.port)))
    (app := web.Application()).router.add_post("/v1/completions", complete)
    web.run_app(app, sock=listener, backlog=2048)


def described():
    names = "PATH", "PYTHONPATH", "PYTHONSAFEPATH", "LD_LIBRARY_PATH", "VLLM_API_KEY"
    return {"pid": os.getpid(), **{name: os.environ.get(name) for name in names}}


if __name__ == "__main__":
    main()
