"""`sft serve-model` as its callers meet it. The tests share one server, and follow one another."""

import asyncio
import json
import runpy
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import aiohttp
import httpx
import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families
from scipy.special import expit
from transformers import AutoTokenizer

from sft_core.data.example import Example
from sft_core.data.tables import HOLDOUT, read_rows
from sft_core.store.gc import collect_garbage
from tests.support.commands import User, wait_for
from tests.support.pipeline import ROOT
from tests.support.rows import write_jsonl
from tests.support.verifiers import Stable, worded

KEY = "a-key-for-the-tests"

IN_A_TRAINER = """
import json, logging, os, random, signal, sys, warnings
import huggingface_hub, numpy, torch
from transformers import AttentionInterface
import sft

def state():
    return repr([
        dict(os.environ), os.getcwd(), random.getstate(), numpy.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(), torch.get_num_threads(), torch.get_default_dtype(),
        torch.backends.cuda.cudnn_sdp_enabled(), torch.is_grad_enabled(),
        list(AttentionInterface()), type(huggingface_hub.get_session()),
        logging.root.level, logging.root.handlers, signal.getsignal(signal.SIGTERM),
    ])

before = state()
verifier = sft.load(sys.argv[1])
if not (forked := os.fork()):  # As a data loader does.
    sys.exit()
os.waitpid(forked, 0)
print(json.dumps([each["score"] for each in verifier.predict("asked.jsonl")]))
assert state() == before and "prefect" not in sys.modules
"""


@pytest.fixture(scope="module")
def stable(tmp_path_factory, model_folder):
    stable = Stable(
        tmp_path_factory.mktemp("served"), model_folder(), worded(40), keep={"champions": 1}
    )
    stable.expected = {}
    promote(stable)
    return stable


def promote(stable):
    """Notes the score that validation gave each held-out row, under the new tag."""
    release, held_out = stable.promote(), list(read_rows(stable.prepared.balance.folder / HOLDOUT))
    stable.rows = [Example.model_validate_json(row.body).fields for row in held_out]
    choices = (stable.assessment.held_out.ours.choices[row.id] for row in held_out)
    stable.expected[release.tag] = [expit(yes - no) for no, yes in choices]
    return release


@pytest.fixture(scope="module")
def user(stable):
    write_jsonl(stable.folder / "asked.jsonl", stable.rows)
    return User(stable.folder, SFT_MODEL_KEY=KEY)


@pytest.fixture(scope="module")
def server(user):
    with user.serving_model("mine.yaml", "--device", 0, "--device", 1) as process:
        yield process


def expected(stable):
    return pytest.approx(stable.expected[next(iter(stable.expected))], abs=1e-4)


def ask(server, row):
    return server.client.post("/v1/predict", json={"rows": [row]}).raise_for_status().json()


def metric(server, name):
    families = text_string_to_metric_families(server.client.get("/metrics").text)
    return sum(each.value for family in families for each in family.samples if each.name == name)


def replicas_of(user):
    return [each for each in user.processes("sft-replica") if not each.children()]


def test_the_command_the_library_the_server_and_validation_agree(server, user, stable):
    lines = user.sft("predict", "mine.yaml", "--input", "asked.jsonl").stdout.splitlines()
    printed = list(map(json.loads, lines))
    served = server.client.post("/v1/predict", json={"rows": stable.rows}).json()["predictions"]

    assert [each["score"] for each in printed] == expected(stable)
    assert [each["score"] for each in served] == expected(stable)
    assert [list(each) for each in served] == [list(each) for each in printed]


def test_loading_changes_nothing_in_the_caller_and_needs_no_home(user, stable, tmp_path):
    [folder] = stable.home.champions("mine").glob("*/model")
    elsewhere = User(user.folder, SFT_HOME=str(tmp_path / "none"))
    elsewhere.home = tmp_path / "none"
    result = elsewhere.call("python", "-c", IN_A_TRAINER, folder)

    assert json.loads(result.stdout) == expected(stable) and "died" not in result.stderr
    assert not list(tmp_path.iterdir()) and not elsewhere.processes()


def test_callers_of_one_row_each_share_prefixes(server, user, stable):
    names = ("sft_prompt_tokens_total", "sft_positions_total", "sft_batch_rows_count")
    before = [metric(server, name) for name in names]
    with ThreadPoolExecutor(32) as threads:
        replies = list(threads.map(lambda row: ask(server, row), stable.rows))
    tokens, positions, batches = (metric(server, n) - b for n, b in zip(names, before, strict=True))

    assert [each["predictions"][0]["score"] for each in replies] == expected(stable)
    assert batches < len(replies) / 2 and positions < tokens / 2
    assert server.client.get("/health").json()["replicas"] == len(replicas_of(user)) == 2


@pytest.mark.parametrize("policy", ["llama3", "mistral", "qwen2_5"])
def test_openrlhf_gets_the_score_of_what_its_policy_wrote(server, stable, model_folder, policy):
    """As `SingleTurnAgentExecutor` of OpenRLHF 0.11 builds and sends it. That sets no header."""
    tokenizer = AutoTokenizer.from_pretrained(model_folder(policy))

    async def reward(row):
        chat = [{"role": "user", "content": row["question"]}]
        prompt = tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        ids = tokenizer(text=prompt, add_special_tokens=False)["input_ids"]
        written = tokenizer.encode(f"\n{row['solution']}", add_special_tokens=False)
        written = written[written.index(tokenizer.encode("\n")[-1]) + 1 :]
        query = tokenizer.decode(
            [*ids, *written, tokenizer.eos_token_id], skip_special_tokens=False
        )
        payload = {"query": [query], "prompts": [prompt], "labels": [""]}
        url = server.url.replace("//", f"//openrlhf:{KEY}@") + "/get_reward"
        async with aiohttp.ClientSession() as session, session.post(url, json=payload) as reply:
            reply.raise_for_status()
            return await reply.json()

    async def rollout():
        return await asyncio.gather(*map(reward, stable.rows))

    replies = asyncio.run(rollout())
    assert [one for each in replies for one in each["rewards"]] == expected(stable)
    assert all((each["scores"], each["extra_logs"]) == (each["rewards"], {}) for each in replies)


def test_the_example_for_verl_gives_the_score(server, stable, monkeypatch):
    monkeypatch.setenv("SFT_MODEL_URL", server.url)
    monkeypatch.setenv("SFT_MODEL_KEY", KEY)
    compute_score = runpy.run_path(ROOT / "examples/verl_reward.py")["compute_score"]

    def as_verl_calls_it(row):
        extra = {"question": row["question"], "num_turns": None, "rollout_reward_scores": {}}
        sample = {"solution_str": row["solution"], "ground_truth": "4", "extra_info": extra}
        return compute_score(data_source="mine", **sample)

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(as_verl_calls_it, stable.rows)) == expected(stable)
    assert as_verl_calls_it({"question": "Which?", "solution": ""}) == 0


@pytest.mark.slow
def test_a_replica_that_is_killed_costs_no_request(server, user, stable):
    killed = replicas_of(user)[0]
    killed.kill()
    served = server.client.post("/v1/predict", json={"rows": stable.rows}).json()["predictions"]

    assert [each["score"] for each in served] == expected(stable)
    assert len(replicas_of(user)) == 2 and killed not in replicas_of(user)


@pytest.mark.slow
def test_a_soak_loses_no_request_and_memory_stays_flat(server, user, stable):
    """10,000 requests from 32 clients, with a promotion, a rollback and gc among them."""
    [first], outcomes, memory = stable.expected, Counter(), {}
    address = httpx.URL(server.url)
    champions = {first}  # Those that a request sent now may be answered by.

    def change(how):
        nonlocal champions
        champions = None
        champions = {how().tag}
        collect_garbage(stable.home)

    def measure(name):
        processes = (psutil.Process(server.pid), *replicas_of(user))
        memory[name] = [(each.memory_full_info().uss, each.num_fds()) for each in processes]

    events = {
        2000: lambda: measure("warm"),
        3000: lambda: change(lambda: promote(stable)),
        6000: lambda: change(stable.publisher.roll_back),
        9999: lambda: measure("end"),
    }

    async def drop(body, part):
        _, writer = await asyncio.open_connection(address.host, address.port)
        head = f"POST /v1/predict HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body[: round(part * len(body))].encode())
        await asyncio.sleep(0.004)
        writer.transport.abort()

    async def send(session, random):
        index, kind = random.randrange(len(stable.rows)), random.random()
        novel = {"question": str(random.random()), "solution": "good " * random.randint(0, 40)}
        rows = [stable.rows[index], *random.choices([novel, None], k=random.randint(0, 1))]
        body, status, allowed = json.dumps({"rows": rows}), 200, champions
        if kind < 0.03:
            return await drop(body, random.choice([0.5, 1])) or "dropped"
        if kind < 0.08:
            body, status = random.choice(
                [(body[:-5], 422), (json.dumps({"rows": [0] * 1025}), 413)]
            )
        async with session.post("/v1/predict", data=body) as reply:
            assert reply.status == status
            if status != 200:
                return "refused"
            found = await reply.json()
        assert len(found["predictions"]) == len(rows)
        assert allowed is None or allowed is not champions or found["model"] in allowed
        scores.append((found["model"], index, found["predictions"][0]["score"]))
        return found["model"]

    async def client(numbers, session):
        for number in numbers:
            if event := events.get(number):
                await asyncio.to_thread(event)
            outcome = await send(session, Random(number))
            outcomes[outcome] += 1

    async def soak():
        numbers = iter(range(10_000))
        headers = {"Authorization": f"Bearer {KEY}", "Content-Type": "application/json"}
        async with aiohttp.ClientSession(server.url, headers=headers) as session:
            await asyncio.gather(*(client(numbers, session) for _ in range(32)))

    scores = []
    asyncio.run(soak())
    print(outcomes, memory)  # For the manual's figures: pytest -rP

    assert outcomes.total() == 10_000 and len(outcomes) == 4 and min(outcomes.values()) > 200
    assert max(abs(score - stable.expected[tag][index]) for tag, index, score in scores) < 1e-4
    for (before, files_before), (after, files_after) in zip(*memory.values(), strict=True):
        assert after - before < 20 << 20 and files_after < files_before + 20
    assert ask(server, stable.rows[0])["model"] == first and metric(server, "sft_queued_rows") == 0
    assert "Traceback" not in server.log.read_text()


def test_the_next_request_follows_a_promotion_and_a_rollback(server, stable):
    for change in (lambda: promote(stable), stable.publisher.roll_back):
        tag, reply = change().tag, ask(server, stable.rows[0])

        assert reply["model"] == tag == server.client.get("/health").json()["model"]
        assert reply["predictions"][0]["score"] == pytest.approx(stable.expected[tag][0], abs=1e-4)


def test_sigterm_finishes_what_was_accepted_and_leaves_no_process(server, user, stable):
    replicas = replicas_of(user)
    for each in replicas:
        each.suspend()
    with ThreadPoolExecutor(len(stable.rows)) as threads:
        replies = threads.map(lambda row: ask(server, row), stable.rows)
        wait_for(lambda: metric(server, "sft_queued_rows") == len(stable.rows), 60)
        server.send_signal(signal.SIGTERM)
        address = ("127.0.0.1", httpx.URL(server.url).port)
        wait_for(lambda: _refuses(address), 60, 0.05)
        for each in replicas:
            each.resume()

        assert [each["predictions"][0]["score"] for each in replies] == expected(stable)
    assert server.wait(60) == 0 and not user.processes()


def test_sigterm_has_a_limit_though_a_client_never_reads_its_reply(user, model_folder):
    policy = "--policy", model_folder("deepseek_r1_distill"), "--policy-options", "{}"
    with (
        user.serving_model("mine.yaml", "--max-stop-seconds", 1, *policy) as server,
        socket.socket() as deaf,
    ):
        cut_off = {"query": ["Which?good"], "prompts": ["Which?"], "plain_text": True}
        assert server.client.post("/get_reward", json=cut_off).json()["rewards"] == [0]

        deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1024)
        deaf.connect(("127.0.0.1", httpx.URL(server.url).port))
        asking = f"GET /openapi.json HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n\r\n"
        deaf.sendall(asking.encode() * 1500)
        counts = [-1]

        def is_stuck():
            counts.append(metric(server, "sft_requests_total"))
            return counts[-1] == counts[-2] + 1  # Only our own look at the metrics.

        wait_for(is_stuck, 60, 0.5)
        server.send_signal(signal.SIGTERM)

        assert server.wait(60) == 0 and not user.processes()
        assert server.log.read_text().endswith("(--max-stop-seconds): 1\n")


def _refuses(address):
    with socket.socket() as probe:
        return probe.connect_ex(address) != 0


@pytest.mark.slow
def test_with_a_tag_it_stays_on_that_model_which_gc_leaves_alone(user, stable):
    pinned = promote(stable)
    with user.serving_model("mine.yaml", "--tag", pinned.tag) as server:
        promote(stable), promote(stable)
        collect_garbage(stable.home)
        reply = ask(server, stable.rows[0])

        assert reply["model"] == pinned.tag and pinned.folder.exists()
        assert reply["predictions"][0]["score"] == pytest.approx(
            stable.expected[pinned.tag][0], abs=1e-4
        )
    collect_garbage(stable.home)  # The server was killed, and its lock has gone with it.
    assert not pinned.folder.exists()


def test_it_refuses_to_listen_for_other_machines_without_a_key(stable):
    keyless = User(stable.folder, SFT_MODEL_KEY=" ")
    result = keyless.sft("serve-model", "mine.yaml", "--host", "0.0.0.0", status=2)

    assert "Set SFT_MODEL_KEY" in result.stderr
