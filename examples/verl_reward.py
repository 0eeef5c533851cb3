"""A reward function for verl, which asks a running `sft serve-model`.

    reward.custom_reward_function.path=examples/verl_reward.py

Each row of verl's dataset needs its question in `extra_info`. verl calls this for one sample at a
time, from many threads and processes, and the server gathers those calls into batches.

verl passes neither the chat template nor special tokens, so start the server with `--policy MODEL`.
It then knows whether a response starts as reasoning.
"""

import os
from typing import Any

import requests
from urllib3 import Retry

URL = os.environ.get("SFT_MODEL_URL", "http://127.0.0.1:8000")
KEY = os.environ.get("SFT_MODEL_KEY")

# Together about five minutes, which outlasts a full queue or a restart of the server.
_RETRY = Retry(
    10,
    backoff_factor=0.5,
    status_forcelist=(429, 503),
    allowed_methods=["POST"],
    raise_on_status=False,
    respect_retry_after_header=False,
)
_SESSION = requests.Session()
_SESSION.mount(URL, requests.adapters.HTTPAdapter(pool_maxsize=64, max_retries=_RETRY))


def compute_score(
    data_source: str, solution_str: str, ground_truth: Any, extra_info: dict[str, Any], **_: Any
) -> float:
    question = extra_info["question"]
    body: dict[str, Any] = {
        "query": [question + solution_str],
        "prompts": [question],
        "labels": [ground_truth],
        "plain_text": True,
    }
    headers = {"Authorization": f"Bearer {KEY}"} if KEY else {}
    reply = _SESSION.post(f"{URL}/get_reward", json=body, headers=headers, timeout=600)
    if not reply.ok:
        raise RuntimeError(f"The verifier gave no reward ({reply.status_code}): {reply.text}")
    return reply.json()["rewards"][0]
