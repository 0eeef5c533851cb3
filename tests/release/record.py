"""Writes the fixtures of a release: a project with its SFT_HOME, and what the release said of it.

    PYTHONPATH=CHECKOUT_OF_THE_RELEASE python -P tests/release/record.py

Those of a released format are never written again. A new format gets a folder of its own.
"""

import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.append(str(Path(__file__).parents[2]))

from sft_core.config.layers import merge
from sft_core.store.home import Home
from tests.release.interface import interface
from tests.release.project import LONG, RECORDED, TRAININGS, TRIAL, WRITTEN_IN, training_key
from tests.support.commands import QUICK, User, wait_for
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
        "model": {"name": "base"},
        "data": {"path": "data", "balance": "none"},
        "train": {"max_steps": 150, "batch_size": 16},
        "validation": {"slice_by": "kind"},
        "keep": {"runs": 9, "days": None},
    }
    user.recipe("verifier", **merge(QUICK, settings))


def live(user):
    """Three champions, of which the last is rolled back; a refused run; a trial; a killed run."""

    def night(kinds, status=0):
        write_jsonl(user.folder / "data/train.jsonl", cued(200, taught=kinds))
        return user.json("run", "verifier.yaml", status=status)

    said = {"first": night(2), "second": night(3), "withdrawn": night(4)}
    said["rollback"] = user.json("rollback", "verifier.yaml")
    said["refused"] = night(1, status=3)
    said["trial"] = user.json("run", *TRIAL)

    write_jsonl(user.folder / "data/train.jsonl", cued(200, taught=3))
    run = user.start("sft", "run", "verifier.yaml", *LONG, stderr=subprocess.DEVNULL)
    wait_for(lambda: list(user.home.glob("work/*/checkpoint-*/seal.json")), every=0.02)
    run.kill()
    wait_for(lambda: not user.processes())
    said["killed"] = user.json("show", user.records()[0].id)
    return said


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
        "eval": user.json("eval", "verifier.yaml"),
        "doctor fields": sorted(user.json("doctor", status=None)[0]),
    }


def pack():
    def kept(entry):
        entry.uid, entry.gid, entry.uname, entry.gname = 0, 0, "", ""
        name = Path(entry.name).name
        is_private = name in ("prefect", "own-prefect", "locks", "serve.log")
        return None if is_private or name.startswith("worker-") else entry

    with tarfile.open(RECORDED / "project.tar.xz", "w:xz", preset=9) as archive:
        archive.add(WRITTEN_IN, ".", filter=kept)


if __name__ == "__main__":
    WRITTEN_IN.mkdir()
    RECORDED.mkdir()
    user = User(WRITTEN_IN, OMP_NUM_THREADS="1")
    write_project(user)
    with TemporaryDirectory() as scratch:
        keys = {name: training_key(Home(Path(scratch)), WRITTEN_IN, name) for name in TRAININGS}
    server = user.serve("verifier.yaml")
    server.terminate()  # It has left its schedules, which are stored too.
    server.wait()
    said = live(user) | ask(user)
    pack()
    shutil.rmtree(WRITTEN_IN)
    (RECORDED / "training_keys.json").write_text(json.dumps(keys, indent=1) + "\n")
    (RECORDED / "said.json").write_text(json.dumps(said) + "\n")
    (RECORDED / "interface.txt").write_text("\n".join(interface()) + "\n")
