import subprocess
from functools import partial

import httpx
import pyarrow.parquet as pq
import pytest

from sft_core.base.errors import BadInput
from sft_core.data.problems import PROBLEMS, read_problem_table
from sft_core.evaluation import solving
from sft_core.evaluation.scoring import Evaluator
from sft_core.host.processes import free_port
from sft_core.sampling import solver
from sft_core.sampling.solver import SAMPLE_TABLE, SAMPLES
from sft_core.store.home import Home
from sft_core.store.samples import Sample, opened_bank
from tests.support.commands import User, wait_for
from tests.support.league import League
from tests.support.models import save_model
from tests.support.pipeline import Prepared, recipe_of
from tests.support.policies import ANSWER, THOUGHT, reasoner
from tests.support.rows import graded, public_file, write_jsonl
from tests.support.solvers import Solvers, sums
from tests.support.tokenizers import SMOL

SERVE = "transformers serve --device cpu --dtype float32 --host 127.0.0.1"


@pytest.fixture
def prepare(model_folder, tmp_path):
    home = Home(tmp_path / "home")

    def run(problems, model=None, **reasoning):
        settings = {
            "model": {"dtype": "float32"},
            "validation": {"reasoning": {"path": str(problems), **reasoning}},
        }
        data = write_jsonl(tmp_path / "rows.jsonl", graded(400))
        return Prepared(home, recipe_of("cot-verify", model or model_folder(), data, **settings), 1)

    return run


def test_problems_are_read_as_people_save_them(prepare, tmp_path):
    (file := tmp_path / "problems.csv").write_bytes(
        "\ufeffProblem;Answer \r\nOne?;Working #### 007\r\n\r\nTwo?;NA\r\n".encode()
    )
    read = read_problem_table(prepare(file).inputs.problems.folder / PROBLEMS)

    assert {each.question: each.answer for each in read} == {"One?": "007", "Two?": "NA"}
    with pytest.raises(BadInput, match=r"validation\.reasoning\.columns\.answer"):
        prepare(write_jsonl(tmp_path / "other.jsonl", [{"question": "One?", "result": 1}]))
    with pytest.raises(BadInput, match=r"validation\.reasoning\.path"):
        prepare(tmp_path / "gone.jsonl")


def test_a_problem_with_two_answers_is_not_measured_against_either(prepare, tmp_path):
    rows = [*sums(100), sums(1)[0] | {"answer": "9"}]
    problems = prepare(write_jsonl(tmp_path / "p.jsonl", rows)).inputs.problems

    assert problems.figures["problems"] == 99


@pytest.fixture
def server():
    with Solvers() as solvers:
        yield solvers


@pytest.fixture
def measured(prepare, server, tmp_path):
    """The metrics of a base model whose endpoint writes this for the sum of each problem."""

    def measure(write, problems=None, model=None, **settings):
        server.solve = lambda _model, total, _random: write(total)
        file = write_jsonl(tmp_path / "p.jsonl", problems or sums(4))
        prepared = prepare(file, model, endpoint=server.origin, **settings)
        evaluator, base = Evaluator(prepared.home, prepared.recipe, prepared.do), prepared.base
        return solving.against_base(evaluator, prepared.inputs.problems, base, base)

    return measure


def test_only_a_new_problem_is_solved_again(measured, server):
    for count, samples in ((4, 2), (5, 2), (5, 3)):
        measured(lambda total: (f"A: {total}", "stop"), sums(count), samples=samples)

    assert list(server.written.values()) == [3] * 5


def test_only_an_unreadable_reference_leaves_a_problem_out_of_the_accuracy(measured):
    texts = {
        0: (r"\boxed{\text{zero}}", "stop"),
        2: (r"\boxed{negative 2}", "stop"),
        4: (r"\boxed{4 \oplus 0}", "stop"),
        6: (r"\boxed{6}, or so it", "length"),
        8: (r"\boxed{8}", "stop"),
    }
    found = measured(texts.get, [*sums(4), sums(5)[4] | {"answer": "}}{{^"}])

    assert [found[name] for name in ("accuracy", "ungradable", "cut_off")] == [1 / 4, 2 / 5, 1 / 5]


@pytest.mark.parametrize(
    ("stop", "accuracy"),
    [({}, 1), ({"stop": "</think>"}, 1), ({"stop": "Wait"}, 0), ({"stop": []}, 0)],
)
def test_reasoning_is_graded_only_if_it_was_stopped_at_its_end(measured, stop, accuracy):
    found = measured(lambda total: (f"<think>\nIt is \\boxed{{{total}}}.", "stop"), **stop)

    assert found["accuracy"] == accuracy


@pytest.mark.parametrize(
    ("template", "end"), [("gemma4", "<channel|>"), ("gptoss", "<|end|><|start|>assistant")]
)
def test_the_default_stops_where_the_models_own_template_ends_its_reasoning(
    measured, server, tmp_path, template, end
):
    policy = reasoner(template)
    folder = save_model(tmp_path / "model", "llama", policy.tokenizer)

    def write(total):
        text = policy.whole.replace(THOUGHT, f"It is \\boxed{{{total}}}.")
        return text.replace(ANSWER, r"\boxed{99}"), "stop"

    assert measured(write, model=folder)["accuracy"] == 1
    assert server.requests[0]["stop"] == [end]
    assert end.partition(">")[0] + ">" in server.requests[0]["preserved_tokens"]


def test_the_ratio_and_the_gain_are_the_candidates_over_the_bases_on_unseen_problems(
    tmp_path, model_folder, monkeypatch
):
    rows = [{"question": "One?", "answer": "1"}]
    rows += [{"question": row["question"], "answer": "2"} for row in graded(10)]
    problems = write_jsonl(tmp_path / "p.jsonl", rows)
    data = {"path": str(write_jsonl(tmp_path / "rows.jsonl", graded(80))), "decontaminate": False}
    league = League(tmp_path, model_folder(), data, validation={"reasoning": str(problems)})

    def generate(_replicas, job, prompts):
        text, tokens = ("2", 30) if job.model.adapter else ("1", 40)
        with opened_bank(job.bank_file) as bank:
            bank.add(Sample(each.key, 0, text, tokens, cut_off=False) for each in prompts)

    monkeypatch.setattr(solver, "generate", generate)
    found = league.night(1.0).metrics
    unseen = 10 - found["reasoning.overlap"]

    assert 0 < unseen < 10 and found["reasoning.token_ratio"] == 0.75
    assert found["reasoning.accuracy_gain"] == pytest.approx((unseen - 1) / (unseen + 1))


def bank_of(prepared):
    def stop(work):
        raise LookupError(work.bank)

    evaluator = Evaluator(prepared.home, prepared.recipe, stop)
    with pytest.raises(LookupError) as raised:
        solving.solve(evaluator, prepared.inputs.problems, prepared.base, "the model")
    return str(raised.value)


def test_another_serve_command_solves_the_problems_again(prepare, tmp_path):
    file = write_jsonl(tmp_path / "p.jsonl", [{"question": "One?", "answer": "1"}])
    each = [prepare(file, serve=f"vllm serve {{model}} {flag}") for flag in ("", "", "-q fp8")]
    keys = list(map(bank_of, each))

    assert keys[0] == keys[1] != keys[2]


def solved(prepared):
    problems = prepared.inputs.problems
    with (evaluator := Evaluator(prepared.home, prepared.recipe, prepared.do)).replicas:
        found = solving.against_base(evaluator, problems, prepared.base, prepared.base)
    return found, pq.read_table(prepared.done["sample"].folder / SAMPLES / SAMPLE_TABLE).to_pylist()


@pytest.mark.slow
def test_the_demo_model_writes_the_same_by_transformers_and_through_a_server(prepare, tmp_path):
    ask = partial(prepare, public_file("gsm8k_problems.jsonl"), SMOL, max_rows=3, temperature=0)
    here, own = solved(ask(max_tokens=24))
    _, started = solved(ask(max_tokens=24, serve=SERVE + " {model} --port {port}"))

    assert [each["text"].strip() for each in own] == [each["text"].strip() for each in started]
    assert {(each["tokens"], each["cut_off"]) for each in own + started} == {(24, True)}
    assert (here["mean_tokens"], here["cut_off"], here["token_ratio"]) == (24, 1, 1)

    url = f"http://127.0.0.1:{(port := free_port())}"
    server = User(tmp_path).start(*SERVE.split(), "--port", port, stderr=subprocess.DEVNULL)
    try:
        wait_for(lambda: answers(url))
        _, running = solved(ask(max_tokens=8, endpoint=f"{url}/v1"))
    finally:
        server.kill()
    for short, long in zip(running, own, strict=True):
        assert short["tokens"] == 8 and long["text"].strip().startswith(short["text"].strip())


@pytest.mark.slow
@pytest.mark.parametrize(("top_p", "different"), [(1, 3), (1e-6, 1)])
def test_samples_of_one_problem_differ_unless_top_p_leaves_one_token(
    prepare, tmp_path, top_p, different
):
    file = write_jsonl(tmp_path / "problems.jsonl", [{"question": "One?", "answer": "1"}])
    _, solutions = solved(prepare(file, samples=3, top_p=top_p, max_tokens=8))

    assert [each["number"] for each in solutions] == [0, 1, 2]
    assert len({each["text"] for each in solutions}) == different


def answers(url):
    try:
        return httpx.get(f"{url}/health").is_success
    except httpx.TransportError:
        return False


@pytest.mark.slow
def test_a_run_measures_both_models_once_and_the_gate_uses_it(tmp_path):
    user, problems = User(tmp_path), public_file("gsm8k_problems.jsonl")
    options = (
        *("run", "cot-verify", "--demo", "--set", "train.max_steps=3"),
        *("--set", "validation.max_rows=64", "--set", "model.dtype=float32"),
        *("--set", f"validation.reasoning={{path: {problems}, max_rows: 4, max_tokens: 32}}"),
        *("--set", "gate.max.reasoning.mean_tokens=0.5"),
    )
    first, again = user.json(*options, status=3), user.json(*options, status=3)

    assert 1 <= first["metrics"]["reasoning.mean_tokens"] <= 32
    assert 0 < first["metrics"]["reasoning.base_cut_off"] <= 1
    assert "reasoning.mean_tokens is" in first["gate"]["reason"]
    assert again["metrics"] == first["metrics"] and again["steps"][5]["status"] == "cached"
