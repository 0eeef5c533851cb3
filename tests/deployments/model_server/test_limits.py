"""The routes under uvicorn in this process, where a test can hold the model up or break it."""

import json
import socket
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import torch
import uvicorn
from fastapi.testclient import TestClient

from deployments.model_server import ServerLimits
from deployments.model_server.app import make_app
from deployments.model_server.middleware import ServerMetrics
from sft_core.base.errors import Failure
from sft_core.config.recipe import Request
from sft_core.serving.locate import Locator
from sft_core.serving.policy import Policy
from sft_core.serving.service import ModelService, _RestartingReplica, _StartPredictor
from tests.support.commands import wait_for
from tests.support.engines import children_in_process
from tests.support.templates import tokenizer_of
from tests.support.verifiers import Stable, worded

KEY, ROW = "sésame:ouvre-toi", {"question": "Which?", "solution": "good"}
LIMITS = ServerLimits(body_bytes=2000, rows=4, queued_rows=6, queued_bytes=3000, body_seconds=1)
JSON = {"Content-Type": "application/json"}


@pytest.fixture(scope="module")
def stable(tmp_path_factory, model_folder):
    stable = Stable(tmp_path_factory.mktemp("limits"), model_folder(), worded(8))
    stable.promote()
    return stable


@pytest.fixture(scope="module")
def client(stable):
    with pytest.MonkeyPatch.context() as patch, children_in_process():
        patch.setenv("SFT_HOME", str(stable.home.root))
        with (
            ModelService(Locator(Request(recipe=str(stable.file))), "server") as service,
            socket.create_server(("127.0.0.1", 0)) as listener,
        ):
            service.load()
            app = make_app(service, ServerMetrics(), KEY, LIMITS)
            server = uvicorn.Server(uvicorn.Config(app, lifespan="off", ws="none", log_config=None))
            (thread := threading.Thread(target=server.run, args=[[listener]])).start()
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, auth=("anyone", KEY), timeout=60) as client:
                client.service = service
                yield client
            server.should_exit = True
            thread.join()


@pytest.fixture
def held_up(monkeypatch):
    """The model answers nothing until `gate` is set. `seen` has the rows that reached it."""
    gate, real = threading.Event(), _RestartingReplica.answer
    gate.seen = []

    def slow(replica, batch):
        gate.seen += [query.body for query in batch]
        assert gate.wait(60)
        return real(replica, batch)

    monkeypatch.setattr(_RestartingReplica, "answer", slow)
    yield gate
    gate.set()


def predict(client, *rows, **options):
    return client.post("/v1/predict", json={"rows": rows}, **options)


def await_queue(client, rows):
    wait_for(lambda: f"sft_queued_rows {rows:.1f}" in client.get("/metrics").text, 30, 0.01)


def test_every_route_but_health_needs_the_key(client):
    own = ("/v1/predict", "/v1/chat/completions", "/v1/models", "/get_reward", "/metrics")
    for path in (*own, "/docs", "/openapi.json", "/health/"):
        for header in ("", "Bearer", "Bearer wrong", "Basic %%", "Basic Og=="):
            assert (
                client.post(path, auth=None, headers={"Authorization": header}).status_code == 401
            )

    bearer = {"Authorization": f"Bearer {KEY}".encode()}
    assert predict(client, ROW, auth=None, headers=bearer).status_code == 200
    assert client.get("/health", auth=None).json()["model"].startswith("v")
    paths = client.get("/openapi.json").json()["paths"]
    assert set(paths) == {*own, "/health"}


@pytest.mark.parametrize(
    ("path", "body", "status", "said"),
    [
        ("/v1/predict", {"rows": [ROW] * 5}, 413, "may have 4 rows, and this has 5"),
        ("/v1/predict", {"rows": ["a" * 2000]}, 413, "2,000 bytes"),
        ("/v1/predict", iter([b" " * 900] * 3), 413, "2,000 bytes"),
        ("/v1/predict", {"rows": ROW}, 422, "body.rows"),
        ("/v1/predict", {"row": [ROW]}, 422, "body.rows: Field required"),
        ("/v1/predict", {"rows": [], "\ud800": float("nan")}, 422, "body"),
        ("/v1/predict", {"rows": [ROW], "max_new_tokens": 10**6}, 422, "4096"),
        ("/v1/predict", b'{"rows": [', 422, "JSON decode error"),
        ("/v1/predict", b"[" * 1900, 400, "parsing"),
        ("/v1/predict", b"\xff\xfe\xfd", 400, "parsing"),
        ("/get_reward", {"query": ["a"], "prompts": []}, 422, "of one length"),
        ("/get_reward", {"query": ["a"]}, 422, "body.prompts"),
        ("/get_reward", {"query": ["Wh good"], "prompts": ["Why?"]}, 422, "start with its prompt"),
        ("/get_reward", {"query": ["good"], "prompts": [""]}, 422, "no question"),
        ("/v1/predict", dict.fromkeys(range(101)), 422, "should have only `rows`"),
    ],
)
def test_a_bad_request_is_told_why(client, path, body, status, said):
    reply = client.post(
        path, content=json.dumps(body) if type(body) is dict else body, headers=JSON
    )

    assert (reply.status_code, said in reply.json()["detail"]) == (status, True), reply.text


def test_bad_rows_are_rejected_alone_and_no_rows_are_no_fault(client):
    rows = json.dumps({"rows": [None, ROW | {"solution": "\ud800"}, ROW, {"\ud800": float("nan")}]})
    found = client.post("/v1/predict", content=rows, headers=JSON).json()["predictions"]

    assert ["score" in each for each in found] == [False, False, True, False]
    assert predict(client).json()["predictions"] == []
    assert "Content-Type" in client.post("/v1/predict", content=rows).json()["detail"]


@pytest.mark.parametrize(
    ("item", "count", "status"), [("0", 200_000, 422), ("0", 1_000_000, 413), ("{}", 700_000, 413)]
)
def test_a_body_of_countless_values_is_refused_before_it_takes_memory(client, item, count, status):
    body = f'{{"prompts": [], "query": [{",".join([item] * count)}]}}'
    roomy = TestClient(
        make_app(client.service, ServerMetrics(), None, ServerLimits()), headers=JSON
    )
    tracemalloc.start()
    try:
        reply, (_, peak) = roomy.post("/get_reward", content=body), tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    text = {"query": ["Which?" + '", [{' * 200_000], "prompts": ["Which?"]}

    assert reply.status_code == status and peak < 30 << 20
    assert roomy.post("/get_reward", json=text).json()["rewards"] == [0]


def test_out_of_memory_is_a_503_and_never_a_reward(client, monkeypatch):
    def exhausted(*_, **__):
        raise torch.OutOfMemoryError

    reward = {"query": ["Which? good"], "prompts": ["Which?"]}
    with monkeypatch.context() as shortage:
        shortage.setattr("sft_core.inference.losses._summed_losses", exhausted)
        for reply in (client.post("/get_reward", json=reward), predict(client, ROW)):
            assert (reply.status_code, reply.headers["Retry-After"]) == (503, "1")
            assert "Out of memory" in reply.json()["detail"]

    assert client.post("/get_reward", json=reward).json()["rewards"][0] > 0


@pytest.mark.parametrize(
    ("template", "response", "outcome"),
    [
        ("deepseek_r1_distill", "good", "zero"),
        ("deepseek_r1_distill", "bad</think>good", "score"),
        ("gptoss", "analysis good", "zero"),
        ("gptoss", "analysisbadassistantfinalgood", "score"),
        ("gemma4_v10", "good", "score"),
        ("gemma4_v10", "thought\nbad\ngood", "error"),
        ("mistral_medium_3_5", "badgood", "error"),
    ],
)
def test_plain_text_is_read_by_the_policys_template(client, template, response, outcome):
    app = make_app(client.service, ServerMetrics(), None, LIMITS, Policy.of(tokenizer_of(template)))
    body = {"query": [f"Which?{response}"], "prompts": ["Which?"], "plain_text": True}
    reply = TestClient(app).post("/get_reward", json=body)

    if outcome == "error":
        assert reply.status_code == 422 and "skip_special_tokens=False" in reply.text
    else:
        assert (reply.json()["rewards"][0] > 0) == (outcome == "score")


def test_a_body_that_never_arrives_is_given_up_on(client):
    with socket.create_connection((client.base_url.host, client.base_url.port), 30) as stalled:
        stalled.sendall(b"GET /health HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n\r\n{")

        assert stalled.recv(100).startswith(b"HTTP/1.1 408")


@pytest.mark.parametrize("rows", [[ROW] * 3, [ROW | {"solution": "good " * 250}]])
def test_a_full_queue_refuses_more_and_answers_what_it_took(client, held_up, rows):
    with ThreadPoolExecutor() as threads:
        taken = [threads.submit(predict, client, *rows) for _ in range(2)]
        await_queue(client, 2 * len(rows))
        refused = predict(client, rows[0])
        held_up.set()

    assert (refused.status_code, refused.headers["Retry-After"]) == (429, "1")
    assert [each.result().status_code for each in taken] == [200, 200]
    assert predict(client, *rows).status_code == 200


def test_the_rows_of_a_client_that_has_left_are_not_computed(client, held_up):
    with ThreadPoolExecutor() as threads:
        first = threads.submit(predict, client, ROW)
        wait_for(lambda: held_up.seen, 30, 0.01)
        with pytest.raises(httpx.ReadTimeout):
            predict(client, ROW | {"solution": "unwanted"}, timeout=0.3)
        await_queue(client, 1)
        held_up.set()

    assert first.result().status_code == predict(client, ROW).status_code == 200
    assert len(held_up.seen) == 2 and 'status="499"} 1.0' in client.get("/metrics").text


def test_a_tag_is_not_left_for_a_new_champion(client, stable):
    tag = predict(client, ROW).json()["model"]
    with ModelService(Locator(Request(recipe=str(stable.file)), tag), "server") as pinned:
        promoted = stable.promote().tag
        pinned.follow()

        assert (pinned.served.tag, predict(client, ROW).json()["model"]) == (tag, promoted)


@pytest.mark.parametrize("promotes", [False, True])
def test_a_model_that_cannot_start_gives_503_until_it_can(client, stable, monkeypatch, promotes):
    def broken(*_):
        raise Failure("No device.")

    monkeypatch.setattr("sft_core.serving.service._SECONDS_BETWEEN_STARTS", 0)
    tag = stable.promote().tag if promotes else predict(client, ROW).json()["model"]
    with monkeypatch.context() as outage:
        outage.setattr(_RestartingReplica, "answer", broken)
        outage.setattr(_StartPredictor, "run", broken)
        reward = {"query": ["Which? good"], "prompts": ["Which?"]}
        for reply in (client.post("/get_reward", json=reward), client.get("/health")):
            assert (reply.status_code, reply.json()) == (503, {"detail": "No device."})

    assert predict(client, ROW).json()["model"] == client.get("/health").json()["model"] == tag


@pytest.mark.parametrize("fault", ["files", "loading"])
def test_a_champion_that_does_not_load_leaves_the_last_in_place(client, stable, monkeypatch, fault):
    before, real = predict(client, ROW).json(), _StartPredictor.run
    release = stable.promote()

    def failing(job, engine):
        if job.model.adapter == release.folder:
            raise Failure("It is damaged.")
        real(job, engine)

    if fault == "files":
        (release.folder / "adapter_model.safetensors").write_bytes(b"")
    else:
        monkeypatch.setattr(_StartPredictor, "run", failing)

    assert predict(client, ROW).json() == before
    assert "is damaged" in client.get("/health").json()["behind"]
    stable.publisher.roll_back()
    assert predict(client, ROW).json() == before
    assert client.get("/health").json() == {"model": before["model"], "replicas": 1, "behind": None}
