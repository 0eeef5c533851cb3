"""The routes. `/docs` shows them, from these types and docstrings."""

from importlib.metadata import version
from typing import Annotated, Any, Self

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field, model_validator

from deployments.model_server.desk import Desk
from deployments.model_server.guard import RETRY_SOON, Guard
from deployments.model_server.limits import Limits
from deployments.model_server.metrics import Measured, Metrics
from sft_core.base.errors import BadInput, Failure
from sft_core.loaded.policy import Policy
from sft_core.loaded.queries import numbered, with_max_new_tokens
from sft_core.loaded.resident import Resident

_SECONDS_TO_FOLLOW = 0.5
_MOST_PROBLEMS, _MOST_KEYS = 5, 100
_ROW = {"question": "What is 7 + 5?", "solution": "7 + 5 = 12. The answer is 12."}


class PredictRequest(BaseModel, extra="forbid"):
    rows: list[Any] = Field(description="Rows as `sft predict` reads them.", examples=[[_ROW]])
    max_new_tokens: Annotated[int, Field(ge=1, le=Limits.new_tokens)] | None = Field(
        None, description="For a chat model. By default 256.", examples=[None]
    )

    @model_validator(mode="before")
    @classmethod
    def _few_keys(cls, body: Any) -> Any:
        """Each unknown key would get an error of its own."""
        if isinstance(body, dict) and len(body) > _MOST_KEYS:
            raise ValueError("the body should have only `rows`, and perhaps `max_new_tokens`")
        return body


class PredictReply(BaseModel):
    model: str = Field(description="The tag of the model that answered.")
    predictions: list[dict[str, Any]] = Field(
        description="One for each row, in order. That of an unusable row says why, in `rejected`."
    )


class RewardRequest(BaseModel):
    query: list[str] = Field(
        description="Each prompt and its response, with the policy's special tokens.",
        examples=[[f"{_ROW['question']}\n{_ROW['solution']}<|endoftext|>"]],
        fail_fast=True,  # An error takes a kilobyte, and there may be one for every item.
    )
    prompts: list[str] = Field(examples=[[f"{_ROW['question']}\n"]], fail_fast=True)
    labels: list[Any] | None = Field(None, examples=[["12"]])
    plain_text: bool = Field(
        False,
        description="Each prompt is the question as it was before the policy's chat template, and "
        "each response was decoded without special tokens.",
    )

    @model_validator(mode="after")
    def _a_prompt_for_each_query(self) -> Self:
        if len(self.query) != len(self.prompts):
            raise ValueError("query and prompts should be of one length")
        return self


class RewardReply(BaseModel):
    rewards: list[float] = Field(description="Each `score`, or 0 for a response with no solution.")
    scores: list[float] = Field(description="The same.")
    extra_logs: dict[str, Any] = {}
    model: str = Field(description="The tag of the model that answered.")


class Health(BaseModel):
    model: str = Field(description="The tag of the model that is loaded.")
    replicas: int
    behind: str | None = Field(description="Why that is not the champion, if it should be.")


class Problem(BaseModel):
    detail: str


_REFUSALS: dict[int | str, dict[str, Any]] = {
    status: {"model": Problem, "description": description}
    for status, description in {
        401: "The key is missing or wrong.",
        413: "The body is too large, or has too many rows.",
        422: "The body does not have this form, or a reward cannot be given for its prompt.",
        429: "The queue is full. Try again.",
        503: "The model's process has run out of memory, died, or cannot be started. Try again.",
    }.items()
}


def make_app(
    resident: Resident,
    metrics: Metrics,
    key: str | None,
    limits: Limits,
    policy: Policy | None = None,
) -> FastAPI:
    app = FastAPI(title="sft serve-model", version=version("sft"), redoc_url=None)
    app.add_middleware(Guard, key=key, limits=limits)
    app.add_middleware(Measured, metrics=metrics)
    app.exception_handler(RequestValidationError)(_explain)
    app.exception_handler(Failure)(_refuse)
    desk = Desk(resident, limits, metrics)

    @app.post("/v1/predict", responses=_REFUSALS)
    async def predict(body: PredictRequest, request: Request) -> PredictReply:
        """The model's answer for each row."""
        served, predictions = await desk.answer(
            request,
            len(body.rows),
            lambda it: with_max_new_tokens(it.reader.of_records(body.rows), body.max_new_tokens),
        )
        return PredictReply(model=served.tag, predictions=numbered(predictions))

    @app.post("/get_reward", responses=_REFUSALS)
    async def get_reward(body: RewardRequest, request: Request) -> RewardReply:
        """Rewards, in the protocol of OpenRLHF's remote reward model."""
        served, predictions = await desk.answer(
            request,
            len(body.query),
            lambda it: it.rewarder.of_queries(
                body.query, body.prompts, body.labels or (), policy, body.plain_text
            ),
        )
        rewards = served.rewarder.rewards(predictions)
        return RewardReply(rewards=rewards, scores=rewards, model=served.tag)

    @app.get("/health", responses={503: _REFUSALS[503]})
    async def health() -> Health:
        """Which model is loaded. This needs no key."""
        await desk.check_health(_SECONDS_TO_FOLLOW)
        return Health(model=resident.served.tag, replicas=resident.replicas, behind=resident.behind)

    @app.get("/metrics", response_class=Response)
    async def report_metrics() -> Response:
        """Counts of requests, rows and tokens, in Prometheus' text format."""
        metrics.model.info({"tag": resident.served.tag})
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return app


async def _refuse(_request: Request, failure: Failure) -> Response:
    detail = {"detail": str(failure).encode(errors="replace").decode()}
    if isinstance(failure, BadInput):
        return JSONResponse(detail, 422)
    return JSONResponse(detail, 503, RETRY_SOON)


async def _explain(request: Request, error: RequestValidationError) -> Response:
    """FastAPI's own reply repeats the input, which may be megabytes long, or not valid JSON."""
    problems = [
        f"{'.'.join(map(str, each['loc']))[:80]}: {each['msg']}"
        for each in error.errors()[:_MOST_PROBLEMS]
    ]
    if "json" not in request.headers.get("content-type", ""):
        problems = ["Send JSON, with the header Content-Type: application/json"]
    detail = "; ".join(problems).encode(errors="replace").decode()
    return JSONResponse({"detail": f"{detail}."}, 422)
