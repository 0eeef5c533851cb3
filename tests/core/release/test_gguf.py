"""GGUF files under llama.cpp's real server, and their Modelfiles under the real Ollama."""

import json
import shutil
import subprocess
from contextlib import contextmanager, suppress
from functools import partial

import gguf
import httpx
import pytest
import torch
from huggingface_hub import hf_hub_download
from peft import PeftModel
from tokenizers import Tokenizer
from transformers import AutoModelForCausalLM, AutoTokenizer

import sft
from sft_core.base.errors import BadInput, Failure
from sft_core.config.recipe import Request, resolve
from sft_core.host.processes import free_port, guarded
from sft_core.pipeline.steps.pin import check_publishing
from sft_core.release.gguf.vocabulary import Vocabulary
from sft_core.release.publish import Publisher
from tests.support.commands import wait_for
from tests.support.families import MODELS, needs_llama_cpp, save_family
from tests.support.models import save_model
from tests.support.rows import preferred
from tests.support.tokenizers import SMOL
from tests.support.verifiers import worded

pytestmark = needs_llama_cpp

AWKWARD = ("12345 isn't 6,789.\n\n3. Then", "naïve 中文 🙂", "  two  spaces\n\ttab", "WE'LL x_y/z")
ROWS = [
    row | {"question": f"{row['question']} {AWKWARD[n // 4 % 4]}"}
    for n, row in enumerate(worded(16))
]
TALKS = [{"prompt": f"Say {n}", "response": f"{AWKWARD[n % 4].strip()} {n}"} for n in range(24)]
SYSTEM, ASKED = {"role": "system", "content": "Be {{ brief }}."}, {"role": "user", "content": "Hi"}
TWO_TURNS = [ASKED, {"role": "assistant", "content": "Yes"}, {"role": "user", "content": "So?"}]
CONVERSATIONS = [[ASKED], [SYSTEM, ASKED], TWO_TURNS, [SYSTEM, *TWO_TURNS, *TWO_TURNS[1:]]]
SYSTEM_COMES_LAST = (
    "<s>{% for it in messages if it.role != 'system' %}{% if it.role == 'user' %}[INST] "
    "{% if messages[0].role == 'system' and loop.last %}{{ messages[0].content + '\\n\\n' }}"
    "{% endif %}{{ it.content }}[/INST]{% else %} {{ it.content }}</s>{% endif %}{% endfor %}"
)


@contextmanager
def serving(command, folder, route, environment=None):
    """`{port}` is filled in, in the command and in the variables."""
    port = free_port()
    variables = {name: it.format(port=port) for name, it in (environment or {}).items()}
    words = [str(each).format(port=port) for each in command]
    client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=120, trust_env=False)

    def is_up():
        with suppress(httpx.TransportError):
            return client.get(route).is_success

    with guarded(words, variables, folder / "server.log"), client:
        wait_for(is_up, 60)
        client.variables = variables
        yield client


def llama_server(file):
    exact = ("-ctk", "f32", "-ctv", "f32", "-fa", "off", "-c", "1024", "-np", "1", "-t", "1")
    command = ["llama-server", "-m", file, "--host", "127.0.0.1", "--port", "{port}", *exact]
    return serving(command, file.parent.parent, "/health")


def export(stable, *types, **options):
    return sft.export(stable.file, stable.folder / "out", format="gguf", quantize=types, **options)


@pytest.mark.parametrize("family", MODELS)
def test_in_float32_llama_server_gives_our_ids_and_log_odds(new_stable, tmp_path, family):
    base, options = save_family(tmp_path / "base", family), {"enable_thinking": False}
    stable = new_stable(ROWS, base, model={"template_options": options})
    adapter = stable.promote().folder
    found, rows = export(stable), ROWS[::4][:8]
    ours, tokenizer = sft.predict(stable.file, rows), AutoTokenizer.from_pretrained(adapter)
    no, yes = (tokenizer.encode(f"\n{it}", add_special_tokens=False)[-1] for it in ("No", "Yes"))
    model = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter)

    with llama_server(tmp_path / "out/model-F32.gguf") as server:
        for row, prediction in zip(rows, ours, strict=True):
            turns = [{"role": "user", "content": f"{row['question']}\n{row['solution']}"}]
            ids = tokenizer.apply_chat_template(
                turns, add_generation_prompt=True, **options
            ).input_ids
            text = server.post("/apply-template", json={"messages": turns}).json()["prompt"]
            read = server.post("/tokenize", json={"content": text, "add_special": True}).json()
            asked = {"messages": turns, "max_tokens": 1, "logprobs": True, "top_logprobs": 700}
            reply = server.post("/v1/chat/completions", json=asked | {"logit_bias": [[yes, 99]]})
            [step] = reply.json()["choices"][0]["logprobs"]["content"]
            theirs = {each["id"]: each["logprob"] for each in step["top_logprobs"]}
            with torch.no_grad():
                expected = model(torch.tensor([ids])).logits[0, -1].log_softmax(-1).tolist()

            assert read["tokens"] == ids
            assert theirs == pytest.approx(dict(enumerate(expected)), abs=1e-3)
            if family != "mistral":  # Its verdicts begin with a space.
                assert theirs[yes] - theirs[no] == pytest.approx(prediction["log_odds"], abs=1e-3)

    assert found.forms["F32"].fidelity.drift < 2.5e-4  # Log-odds that differ by 1e-3, at most.
    assert found.metrics["loss"] == pytest.approx(found.reference["loss"], abs=1e-3)
    assert found.reference["accuracy"] == stable.validation.metrics["accuracy"]


@pytest.mark.parametrize("family", ["qwen3", pytest.param("mistral", marks=pytest.mark.slow)])
def test_a_chat_models_loss_is_ours_even_on_parts_of_characters(new_stable, tmp_path, family):
    base = save_family(tmp_path / "base", family)
    options = {"model": {"template_options": {"enable_thinking": False}}}
    stable = new_stable(TALKS, base, extends="chat", **options)
    stable.promote()
    found = export(stable)

    assert found.metrics["loss"] == pytest.approx(found.reference["loss"], abs=1e-4)
    assert found.forms["F32"].fidelity.drift < 1e-3


def test_a_half_precision_model_in_float32_is_held_to_its_float32_scores(new_stable, tmp_path):
    base = save_family(tmp_path / "base", "qwen2")
    stable = new_stable(base=base, model={"dtype": "bfloat16"})
    stable.promote()

    assert export(stable, "F32").forms["F32"].fidelity.drift < 2.5e-4


def test_the_ids_are_the_trained_ones_where_the_bases_own_files_would_give_others(
    new_stable, tmp_path
):
    """transformers drops this tokenizer's rule for digits, which llama.cpp knows by its name."""
    base, text = tmp_path / "base", "Steps:\n\n3. Add"
    save_model(base, "llama", AutoTokenizer.from_pretrained(SMOL), hidden_size=64)
    theirs = Tokenizer.from_file(shutil.copy(hf_hub_download(SMOL, "tokenizer.json"), base))
    stable = new_stable([row | {"solution": text + row["solution"]} for row in worded(8)], base)
    trained = Tokenizer.from_file(str(stable.promote().folder / "tokenizer.json"))
    export(stable)

    with llama_server(tmp_path / "out/model-F32.gguf") as server:
        read = server.post("/tokenize", json={"content": text}).json()["tokens"]
    assert read == trained.encode(text).ids != theirs.encode(text).ids


@pytest.mark.parametrize(
    ("rows", "settings"),
    [
        (preferred(12), {"extends": "prefer", "train": {"init_from": None}}),
        (
            [
                {"question": f"Q{n}", "steps": ["a", "b c", "d"], "step_labels": [1, 1, n % 2]}
                for n in range(24)
            ],
            {"objective": "steps"},
        ),
    ],
    ids=["preference", "steps"],
)
@pytest.mark.slow
def test_every_other_objective_is_measured_in_its_own_metric(new_stable, tmp_path, rows, settings):
    stable = new_stable(rows, save_family(tmp_path / "base", "qwen2"), **settings)
    stable.promote()
    found = export(stable)

    assert found.forms["F32"].fidelity.metric == stable.validation.decision.metric
    assert found.metrics == pytest.approx(found.reference, rel=1e-3, abs=1e-3)


@pytest.mark.slow
def test_a_critic_writes_and_judges_under_llama_server(new_stable, tmp_path):
    rows = [row | {"critique": f"It is {row['solution'].split()[-1]}"} for row in worded(20)]
    base = save_family(tmp_path / "base", "qwen2")
    stable = new_stable(rows, base, objective="critic", validation={"critique_tokens": 24})
    stable.promote(steps=60)
    found = export(stable)

    assert found.metrics["tokens_per_verdict"] == found.reference["tokens_per_verdict"]
    assert found.metrics["critiques_cut_off"] < 1
    assert found.forms["F32"].fidelity.drift < 1e-3

    voting = export(
        stable, overrides={"validation": {"votes": 2}, "gate": {"tolerance": 0.99, "min_groups": 2}}
    )
    assert voting.metrics["tokens_per_verdict"] > found.metrics["tokens_per_verdict"]


def test_a_wrong_pre_tokenizer_is_refused_and_nothing_is_written(new_stable, tmp_path, monkeypatch):
    stable = new_stable(ROWS, save_family(tmp_path / "base", "llama"))
    stable.promote()
    monkeypatch.setattr(Vocabulary, "_rule_of_words", lambda _: "smollm")

    with pytest.raises(Failure, match=r"gives a held-out row other token ids .* It reads"):
        export(stable, "Q8_0")
    assert not (tmp_path / "out").exists()


def test_a_coarse_type_is_refused_and_the_publish_step_ships_only_what_passed(
    new_stable, tmp_path, own_hub
):
    base = save_family(tmp_path / "base", "qwen2", hidden_size=256, intermediate_size=256)
    stable = new_stable(worded(100), base, gate={"tolerance": 0.1})
    run, to = stable.validate(steps=60), tmp_path / "published"
    assert stable.validation.metrics["accuracy"] > 0.9

    def publish(*types, run=run):
        own = {"publish": {"gguf": types, "to": str(to), "repo_id": "owner/model"}}
        recipe = resolve(Request(recipe=str(stable.file), overrides=own)).recipe
        rows = partial(stable.prepared.inputs.suite, recipe, stable.prepared.balance)
        stable.publisher = Publisher(stable.home, "mine", recipe, stable.prepared.do, rows)
        return stable.promote(run=run)

    def on_hub():
        return {name for name in own_hub.model("owner/model").files if name.startswith("gguf/")}

    with pytest.raises(Failure, match=r"TQ1_0 GGUF is refused: the gain .* Q4_K_M .* might pass"):
        publish("q8_0", "tq1_0")
    assert not (to.exists() or own_hub.repos or stable.home.champions("mine").exists())

    assert publish("Q8_0", "F16").changed and not publish("Q8_0", "F16").changed
    folder, card = to / "current/gguf", (to / "current/README.md").read_text()
    measured = json.loads((folder / "gguf.json").read_text())["types"]
    own = json.loads((folder / "model-Q8_0.trust.json").read_text())["calibration"]
    reader = gguf.GGUFReader(folder / "model-Q8_0.gguf")
    assert on_hub() == {f"gguf/{each.name}" for each in folder.iterdir()}
    assert gguf.GGMLQuantizationType.Q8_0 in {each.tensor_type for each in reader.tensors}
    assert all(f"{it['fidelity']['metrics']['loss']:.3f}" in card for it in measured.values())
    assert own["log_odds"] != list(stable.validation.candidate.calibration.log_odds)

    publish("F16")
    assert "gguf/model-Q8_0.gguf" not in on_hub() and not list(to.glob("current/gguf/*Q8*"))


@pytest.mark.parametrize(
    ("base", "reason"),
    [
        (lambda tiny, _: tiny(architecture="gpt_neox"), "it is a gpt_neox, and sft writes only"),
        (lambda _, folder: save_family(folder, "llama", hidden_act="gelu"), "activation is gelu"),
    ],
)
def test_another_model_is_refused_before_it_is_trained(
    new_stable, model_folder, tmp_path, base, reason
):
    stable = new_stable(base=base(model_folder, tmp_path / "base"), publish={"gguf": "Q8_0"})
    steps = stable.prepared

    with pytest.raises(BadInput, match=f"publish.gguf: .* cannot be made a GGUF, as .*{reason}"):
        check_publishing(stable.home, steps.resolved, steps["pin"], steps.do)


def test_without_llama_cpp_the_refusal_says_how_to_get_it(new_stable, monkeypatch):
    stable = new_stable()
    monkeypatch.setenv("PATH", "/nowhere")

    with pytest.raises(BadInput, match=r"needs llama-server, .* conda-forge llama.cpp"):
        export(stable)


@pytest.mark.skipif(not shutil.which("ollama"), reason="needs Ollama")
@pytest.mark.parametrize(
    ("family", "template"),
    [
        ("llama", "llama3_2"),
        ("mistral", SYSTEM_COMES_LAST),
        pytest.param("qwen2", None, marks=pytest.mark.slow),
    ],
    ids=lambda it: str(it)[:8],
)
def test_under_its_modelfile_ollama_writes_the_trained_prompt_and_our_answer(
    new_stable, tmp_path, family, template
):
    stable = new_stable(TALKS, save_family(tmp_path / "base", family, template), extends="chat")
    tokenizer = AutoTokenizer.from_pretrained(stable.promote(steps=0).folder)
    export(stable)
    rows = [{"messages": each} for each in CONVERSATIONS]
    ours = sft.predict(stable.file, rows, max_new_tokens=1)
    own = {"OLLAMA_HOST": "127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1", "HOME": str(tmp_path)}

    with serving(["ollama", "serve"], tmp_path, "/", own) as ollama:
        command = ["env", *(f"{name}={it}" for name, it in ollama.variables.items()), "ollama"]
        subprocess.run([*command, "create", "mine"], cwd=tmp_path / "out", check=True)
        for turns, prediction in zip(CONVERSATIONS, ours, strict=True):
            asked = {"model": "mine", "messages": turns, "stream": False}
            shown = ollama.post("/api/chat", json=asked | {"_debug_render_only": True}).json()
            reply = ollama.post("/api/chat", json=asked | {"options": {"num_predict": 1}}).json()
            trained = {"add_generation_prompt": True, "date_string": "01 Jan 2025"}
            text = tokenizer.apply_chat_template(turns, tokenize=False, **trained)

            assert shown["_debug_info"]["rendered_template"] == text
            assert reply["prompt_eval_count"] == len(
                tokenizer.encode(text, add_special_tokens=False)
            )
            if "\N{REPLACEMENT CHARACTER}" not in prediction["response"]:
                assert reply["message"]["content"].strip() == prediction["response"].strip()
