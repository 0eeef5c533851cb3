"""An OpenAI-compatible server on loopback. Like vLLM, it takes what a request leaves out from the
generation config in the model's folder. Its completion is those settings, as JSON."""

import json
import sys
import threading
from pathlib import Path

from tests.support.faults import FaultyServer, Handler

_NEUTRAL = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}


class Completions(FaultyServer):
    def __init__(self, port=0, **more):
        super().__init__(_Handler, port)
        self.more, self.seeds = more, set()
        self.suffix = ""
        """What it adds to the model's name in its answer."""
        self.n, self.finish_reason = "ignored", "stop"
        """transformers' server ignores `n`, and vLLM heeds it."""


class _Handler(Handler):
    ROUTES = (("complete", "/v1/completions"), ("models", "/v1/models"))

    def models(self, _):
        return 200, {}

    def complete(self, _):
        request = json.loads(self.body)
        if "n" in request and self.server.n == "refused":
            return 400, {"error": "Only one completion choice is allowed"}
        self.server.seeds.add(request["seed"])
        config = json.loads(Path(request["model"], "generation_config.json").read_bytes())
        used = {name: (_NEUTRAL | config | request)[name] for name in _NEUTRAL}
        choice = {
            "text": json.dumps(used | self.server.more),
            "finish_reason": self.server.finish_reason,
        }
        return 200, {
            "model": request["model"] + self.server.suffix,
            "choices": [choice] * (request.get("n", 1) if self.server.n == "heeded" else 1),
            "usage": {"completion_tokens": 1},
        }


if __name__ == "__main__":
    Completions(int(sys.argv[1]), gpus=sys.argv[2])
    threading.Event().wait()
