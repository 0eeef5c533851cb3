import json

import pytest

import sft
from sft_core.host.hardware import gpus
from tests.support.commands import User
from tests.support.rows import graded, write_jsonl


@pytest.fixture(scope="module")
def user(tmp_path_factory):
    return User(tmp_path_factory.mktemp("cli"))


@pytest.mark.skipif(bool(gpus()), reason="needs a machine with no GPU")
@pytest.mark.parametrize("recipe", ["cot-verify", "quirky"])
def test_a_full_size_recipe_without_a_gpu_names_demo_before_any_server_or_download(
    recipe, tmp_path
):
    user = User(tmp_path)

    assert "--demo" in user.sft("run", recipe, status=2).stderr
    assert not user.home.exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (
            ("run", "cot-verify", "--set", "train.learning_rat=1"),
            "Did you mean train.learning_rate?",
        ),
        (("run", "cot-verify", "--set", "epochs"), "KEY=VALUE"),
        (("plan", "cot-verfy"), "built-in ones are chat, cot-verify, critic, prefer"),
        (("preview", "chat", "--rows", "many"), "--rows"),
        (("preview", "chat", "--data", "gone.csv"), "gone.csv"),
        (("show", "abc"), "No run has an id"),
        (("promote", "abc"), "No run has an id"),
        (("predict", "chat", "--input", "a.csv"), "chat has no champion"),
        (("rollback", "chat"), "none to go back to"),
    ],
)
def test_bad_input_gives_status_2_and_one_message(user, arguments, message):
    result = user.sft(*arguments, status=2)

    assert message in result.stderr and "Traceback" not in result.stderr
    assert result.stdout == ""


def test_the_version_and_completion(tmp_path):
    asking = {"_SFT_COMPLETE": "complete_bash", "COMP_WORDS": "sft run x --re", "COMP_CWORD": "3"}

    assert User(tmp_path).sft("--version").stdout == f"sft {sft.__version__}\n"
    assert User(tmp_path, **asking).sft().stdout.split() == ["--repo-id"]


def test_doctor_says_how_to_fix_what_it_finds(tmp_path, hub):
    hub.faults["whoami"] = [401]
    checks = {
        each["name"]: each for each in User(tmp_path, **hub.environment).json("doctor", status=1)
    }

    assert checks["DeepSpeed"]["status"] == "ok" and "GB free" in checks["disk"]["found"]
    assert checks["Hub token"]["status"] == "failed" and "HF_TOKEN" in checks["Hub token"]["remedy"]
    assert all(each["remedy"] for each in checks.values() if each["status"] != "ok")


def test_help_imports_nothing_heavy(tmp_path):
    result = User(tmp_path, PYTHONPROFILEIMPORTTIME="1").sft("--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}

    assert "typer" in imported
    assert not imported & {"prefect", "torch", "pandas", "pydantic", "transformers"}


def test_preview_json_has_a_line_for_each_source_row(user, model_folder):
    turns = [("user", "a"), ("assistant", "b"), ("user", "c"), ("assistant", "d")]
    talk = {"messages": [{"role": role, "content": text} for role, text in turns]}
    data = write_jsonl(user.folder / "talk.jsonl", [talk, {"messages": []}, talk])
    options = ("--model", model_folder("qwen3"), "--data", data, "--set", "data.train_on=response")
    first, second, third = map(
        json.loads, user.sft("preview", "chat", *options, "--json").stdout.splitlines()
    )

    assert list(first) == ["row", "text", "input_ids", "labels", "earlier"]
    assert first["text"].endswith("<think>\n\n</think>\n\nd<|im_end|>")
    assert first["earlier"][0]["text"].endswith("b<|im_end|>")
    assert len(first["labels"]) == len(first["input_ids"]) and first["labels"][0] == -100
    assert second == {"row": 2, "rejected": "the conversation has no assistant turn"}
    assert third == first | {"row": 3}


def test_preview_lists_the_columns_that_it_did_not_use(user, model_folder):
    row = {"prompt": "p", "response": "r", "Context": "c", "lang": "en", "history": "Prose."}
    data = write_jsonl(user.folder / "spare.jsonl", [row])
    options = (
        "chat",
        "--model",
        model_folder("qwen3"),
        "--data",
        data,
        "--set",
        "data.where.lang=en",
    )
    listed = "Columns not used: 'Context', 'history'\n"

    assert user.sft("preview", *options).stdout.endswith(listed)
    assert listed in user.sft("preview", *options, "--json").stderr


def test_preview_marks_the_trained_tokens_without_colour_and_keeps_text_as_text(user, model_folder):
    rows = graded(3)
    rows[0]["question"], rows[5]["label"] = "[bold]x[/bold] :smile: \x1b[2J", "?"
    data = write_jsonl(user.folder / "graded.jsonl", rows)
    shown = user.sft(
        "preview", "cot-verify", "--model", model_folder("qwen3"), "--data", data
    ).stdout

    assert "[bold]x[/bold] :smile: \\x1b[2J" in shown and "\x1b" not in shown
    assert (
        "⟦<think>\n\n</think>\n\nYes, I'm sure that every step is absolutely correct.<|im_end|>⟧"
        in shown
    )
    assert "All 6 rows: 5 usable, 1 set aside" in shown
    assert "Classes: 2 of label 0, 3 of label 1" in shown
