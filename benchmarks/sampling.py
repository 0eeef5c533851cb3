"""The memory that it takes to sample and grade a million solutions, and the cost of a second run.

The endpoint is a stand-in in this process, which answers at once. Its solutions have about 700
characters, and one problem in a hundred has fractions, which take math-verify to compare. About
12 minutes on two cores.
"""

import json
import os
import re
import threading
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import Any

import typer

from benchmarks import workloads
from benchmarks.data_steps import measured_run, serving

_SAMPLES = 8
_STEPS_OF_A_SOLUTION = 12


class _Endpoint(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_POST(self) -> None:
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        random, [number] = Random(request["seed"]), re.findall(r"crate (\d+)", request["prompt"])
        choices = [_solution(int(number), random) for _ in range(request.get("n", 1))]
        body = json.dumps({"model": request["model"], "choices": choices}).encode()
        self.send_response(200)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: Any) -> None:
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


def _solution(number: int, random: Random) -> dict[str, str]:
    terms = [(random.randrange(999), random.randrange(999)) for _ in range(_STEPS_OF_A_SOLUTION)]
    steps = [f"The next shelf adds {a} and {b} more, which makes {a + b} in all." for a, b in terms]
    answer = number + random.choice((0, 0, 1, 2))
    boxed = f"\\frac{{{2 * answer}}}{{2}}" if number % 100 == 0 else answer
    return {"text": "\n".join([*steps, f"So it is \\boxed{{{boxed}}}."]), "finish_reason": "stop"}


def _problems(count: int) -> Iterator[dict[str, Any]]:
    for number in range(count):
        yield {"question": f"How many tiles are there in crate {number}?", "answer": number}


def main(samples: int = 1_000_000) -> None:
    with TemporaryDirectory() as scratch, _Server(("127.0.0.1", 0), _Endpoint) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        os.environ["SFT_HOME"] = str(Path(scratch, "home"))
        sample = {
            "models": workloads.SMALL_MODEL,
            "samples": _SAMPLES,
            "endpoint": f"http://127.0.0.1:{server.server_port}",
        }
        file, count = Path(scratch, "problems.jsonl"), samples // _SAMPLES
        options = ["--model", workloads.SMALL_MODEL, "--data", str(file), "--until", "balance"]
        options += ["--set", f"data.sample={json.dumps(sample)}"]
        with serving():
            for what, problems in (("first", count), ("again", count), ("1% more", count * 1.01)):
                workloads.write(file, _problems(round(problems)))
                run = measured_run("sample-verify", *options)
                made = next(step["figures"] for step in run.steps if step["name"] == "sample")
                print(f"{what}: {made['sampled']:,} of {made['samples']:,} made; {run}", flush=True)
        server.shutdown()


if __name__ == "__main__":
    typer.run(main)
