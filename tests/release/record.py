"""Writes the fixtures of a release: a project with its SFT_HOME, and what the release said of it.

    python -m tests.release.record

Add the release to `RELEASES`, and run this on its commit. What is recorded is never written again.
"""

import json
import re
import shutil
import subprocess
import tarfile
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory

import pandas as pd

from sft_core.config.layers import merge
from tests.release.releases import (
    DEMOS,
    LONG,
    MISTRAINED,
    RELEASES,
    SWEEP,
    TINY_GENERATOR,
    TRAININGS,
    TRIAL,
    WRITTEN_IN,
    at_endpoint,
    held_out_groups,
    prepared,
)
from tests.support.commands import QUICK, User, wait_for
from tests.support.faults import FaultyServer, Handler
from tests.support.guessing import PROBLEMS, guessing_model
from tests.support.hub import Hub
from tests.support.models import save_model
from tests.support.rows import cued, write_jsonl
from tests.support.tokenizers import tokenizer_for

_TURNS = """\
{% if tools %}<|im_start|>tools
{{ tools | tojson }}<|im_end|>
{% endif %}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content }}{% for call in turn.tool_calls or [] %}{{ call.function | tojson }}{% endfor %}\
<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
_THINKING = """\
{% for turn in messages %}<|im_start|>{{ turn.role }}
{{ turn.content.split('</think>')[-1] }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
<think>
{% endif %}"""
_COMMON = merge(QUICK, {"model": {"name": "base"}, "keep": {"runs": 9, "days": None}})


class Guesser(Handler):
    """An endpoint that answers with one of the question's numbers, at times negated in words."""

    ROUTES = (("complete", "/v1/completions"),)

    def complete(self, _):
        request = json.loads(self.body)
        random, numbers = Random(request["seed"]), re.findall(r"\d+", request["prompt"])
        forms = [" {}"]
        if not request["prompt"].endswith("The answer is"):
            forms = ["The answer is {}.", r"So \boxed{{{}}}", "The answer is negative {}."]
        texts = [
            random.choice(forms).format(random.choice(numbers)) for _ in range(request.get("n", 1))
        ]
        return 200, {"choices": [{"text": text, "finish_reason": "stop"} for text in texts]}


def write_project(user):
    folder, tokenizer = user.folder, tokenizer_for("qwen3")
    tokenizer.chat_template = _TURNS
    save_model(folder / "base", "llama", tokenizer, initializer_range=0.1)
    (folder / "thinking.jinja").write_text(_THINKING)
    write_jsonl(folder / "data/validation.jsonl", cued(160, 1000))
    write_jsonl(folder / "asked.jsonl", [*cued(2, 5000), {"question": "Alone"}])

    def talks(name, *answer, **columns):
        asked = ([{"role": "user", "content": f"Question {n}"}, *answer] for n in range(200))
        write_jsonl(folder / name, [{"messages": turns, **columns} for turns in asked])

    said = {"role": "assistant", "content": "hello world"}
    call = {"role": "assistant", "tool_calls": [{"name": "add", "arguments": '{"a": 1.10}'}]}
    talks("talk.jsonl", said)
    talks("reasoned.jsonl", said | {"reasoning_content": "good"})
    talks("calls.jsonl", call, {"role": "tool", "content": "3"}, said, tools=[{"name": "add"}])
    settings = {
        "data": {"path": "data", "balance": "none"},
        "train": {"max_steps": 150, "batch_size": 16},
        "validation": {"slice_by": "kind"},
    }
    user.recipe("verifier", **merge(_COMMON, settings))


def write_other_data(folder):
    def stories(start):
        return [row | {"question": story(row)} for row in cued(60, start)]

    def story(row):
        number = int(row["question"].split()[-1])
        return f"A shop has {number} eggs and sells {number % 9 + 2} of them. How many are left?"

    write_jsonl(folder / "even.jsonl", even := cued(100))
    pd.DataFrame(even).to_excel(folder / "even.xlsx", index=False)
    sheet = pd.DataFrame(cued(60, 200)).rename(columns={"question": "Task", "solution": "Working"})
    sheet.assign(mistakes=1 - sheet.pop("label")).to_csv(folder / "sheet.csv", index=False)
    spaced = pd.DataFrame(even).to_csv(index=False).replace(",", ", ")
    (folder / "spaced.csv").write_text(spaced)
    write_jsonl(folder / "topics.jsonl", [row | {"topic": n // 6} for n, row in enumerate(even)])
    write_jsonl(folder / "rare.jsonl", cued(60, 300, taught=2))
    common = [row | {"label": not row["label"]} for row in cued(60, 400, taught=2)]
    write_jsonl(folder / "common.jsonl", common)
    write_jsonl(folder / "hard.jsonl", cued(12, 600))
    write_jsonl(folder / "seen.jsonl", cued(24, 88))
    write_jsonl(folder / "bare.jsonl", stories(700))
    wrapped = [
        row | {"question": f"Solve this problem: {row['question']} Show your work."}
        for row in stories(700)
    ]
    write_jsonl(folder / "wrapped.jsonl", wrapped)
    write_jsonl(folder / "problems.jsonl", PROBLEMS)
    picks = [{"question": f"Is it {n} or {n + 1}?", "answer": n} for n in range(1, 80, 2)]
    write_jsonl(folder / "picks.jsonl", picks)
    write_jsonl(folder / "exam.jsonl", [{"question": f"Add {n}.", "answer": n} for n in range(4)])


def write_other_recipes(user):
    def recipe(name, **settings):
        brief = {"lora": {"rank": 2}, "train": {"max_steps": 2}}
        user.recipe(name, **merge(merge(_COMMON, brief), settings))

    guessing_model(user.folder / "generator")
    sheet = {"path": "sheet.csv", "columns": {"question": "Task", "solution": "Working"}}
    sources = {
        "even": {"path": "even.jsonl", "weight": 1.5},
        "sheet": sheet | {"label": "mistakes == 0"},
    }
    measured = {
        "sets": {"hard": "hard.jsonl"},
        "reasoning": {"path": "exam.jsonl", "max_tokens": 6},
    }
    learning = {"lora": {"rank": 8}, "train": {"max_steps": 150, "batch_size": 16}}
    recipe("mix", data={"sources": sources, "balance": "none"}, validation=measured, **learning)
    guesses = {"models": ["generator"], "samples": 4, "max_tokens": 4, "top_k": 3}
    guesses |= {"system": "Guess.", "instruction": ""}
    problems = {"path": "problems.jsonl", "config": None, "sample": guesses}
    recipe("sampler", extends="sample-verify", data=problems)

    even = {"path": "even.jsonl"}
    recipe("plain", data=even)
    recipe("overlapping", data=even, validation={"sets": {"seen": "seen.jsonl"}})
    recipe("uneven", data={"sources": {"rare": "rare.jsonl", "common": "common.jsonl"}})
    recipe("wrapped", data={"sources": {"bare": "bare.jsonl", "wrapped": "wrapped.jsonl"}})
    recipe("best", data=even, train={"keep_best": True, "eval_steps": 1})
    recipe("spaced", data={"path": "spaced.csv"})
    picks = {"models": ["generator"], "samples": 6, "max_tokens": 32}
    recipe("misgraded", data={"path": "picks.jsonl", "sample": picks})


def other_runs(user, hub, endpoint):
    """A published mix and a sweep of it, two banks of samples, and the runs of `MISTRAINED`."""

    def options(*assignments):
        return [part for each in assignments for part in ("--set", each)]

    said = {"mix": user.json("run", "mix.yaml", "--repo-id", "team/mix")}
    hub.download("team/mix", user.folder / "exported")
    said["sweep"] = user.json("sweep", *SWEEP)
    said["sampler"] = user.json("run", "sampler.yaml", status=None)
    demo = options(*TINY_GENERATOR, *at_endpoint("sample-verify demo", endpoint))
    user.sft("run", "sample-verify", "--demo", "--model", "base", *demo, "--until", "sample")
    for name in MISTRAINED:
        own = options(*at_endpoint(name, endpoint))
        said[name] = user.json("run", f"{name}.yaml", *own, "--until", "train")
    return said


def nights(user):
    """Three champions, of which the last is rolled back; a refused run; a trial."""

    def night(kinds, status=0):
        write_jsonl(user.folder / "data/train.jsonl", cued(200, taught=kinds))
        return user.json("run", "verifier.yaml", status=status)

    said = {"first": night(2), "second": night(3), "withdrawn": night(4)}
    said["rollback"] = user.json("rollback", "verifier.yaml")
    said["refused"] = night(1, status=3)
    said["trial"] = user.json("run", *TRIAL)
    return said


def killed_run(user):
    write_jsonl(user.folder / "data/train.jsonl", cued(200, taught=3))
    run = user.start("sft", "run", "verifier.yaml", *LONG, stderr=subprocess.DEVNULL)
    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")), every=0.02)
    run.kill()
    wait_for(lambda: not user.processes())
    return user.json("show", user.records()[0].id)


def ask(user):
    def lines(*arguments):
        return list(map(json.loads, user.sft(*arguments).stdout.splitlines()))

    predict = ("predict", "verifier.yaml", "--input", "asked.jsonl")
    return {
        "status": user.json("status", status=1),
        "plan": user.json("plan", "verifier.yaml"),
        "preview": lines("preview", "verifier.yaml", "--json", "--rows", "2"),
        "predict": lines(*predict),
        "best": lines(*predict, "--best"),
        "exported": lines("predict", "mix.yaml", "--input", "asked.jsonl"),
        "eval": user.json("eval", "verifier.yaml"),
        "doctor fields": sorted(user.json("doctor", status=None)[0]),
    }


def pack(release):
    def kept(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        name = Path(entry.name).name
        is_private = name in ("prefect", "own-prefect", "hf", "locks", "serve.log")
        return None if is_private or name.startswith("worker-") else entry

    with tarfile.open(release.folder / "project.tar.xz", "w:xz", preset=9) as archive:
        archive.add(WRITTEN_IN, ".", filter=kept)


def note_trainings(release, endpoint):
    with TemporaryDirectory() as scratch:
        folder = release.unpack(Path(scratch))
        steps = {name: prepared(folder, name, endpoint) for name in (*TRAININGS, *MISTRAINED)}
        keys = {name: each.train.key for name, each in steps.items()}
        groups = {name: held_out_groups(steps[name]) for name in DEMOS}
    (release.folder / "training_keys.json").write_text(json.dumps(keys, indent=1) + "\n")
    (release.folder / "held_out_groups.json").write_text(json.dumps(groups) + "\n")


def record(release):
    WRITTEN_IN.mkdir()
    release.folder.mkdir()
    with Hub() as hub, FaultyServer(Guesser) as endpoint:
        user = User(
            WRITTEN_IN, OMP_NUM_THREADS="1", HF_HOME=str(WRITTEN_IN / "hf"), **hub.environment
        )
        write_project(user)
        write_other_data(user.folder)
        write_other_recipes(user)
        server = user.serve("verifier.yaml")  # It leaves its schedules, which are stored too.
        try:
            said = other_runs(user, hub, endpoint) | nights(user)
        finally:
            server.terminate()
            server.wait()
        said |= {"killed": killed_run(user)} | ask(user)
        (release.folder / "said.json").write_text(json.dumps(said) + "\n")
        pack(release)
        note_trainings(release, endpoint)
    shutil.rmtree(WRITTEN_IN)
    shutil.copy(Path(__file__).parents[2] / "examples/own_step.py", release.folder)


if __name__ == "__main__":
    record(RELEASES[-1])
