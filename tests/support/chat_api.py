"""A chat API on loopback, whose answers pass the types of OpenAI's own client."""

import json
import re
import threading
from random import Random

from openai.types.chat import ChatCompletion

from tests.support.faults import FaultyServer, Handler


def adding(request):
    """It solves the last sum of the conversation, and is wrong half of the time."""
    *_, (first, second) = re.findall(r"(\d+) \+ (\d+)", request["messages"][-1]["content"])
    random = Random(f"{request['seed']} {request['model']}")
    total = int(first) + int(second) + random.choice((0, 0, 1, 2))
    return f"{random.choice(('So', 'Then', 'Well'))} it is \\boxed{{{total}}}."


def judging(request):
    """It is never wrong about the solutions of `adding`, or of `Solvers`."""
    prompt = request["messages"][-1]["content"]
    terms = re.search(r"(\d+) \+ (\d+)", prompt)
    given = re.search(r"(?:boxed\{|is )(\d+)[.}]", prompt)
    is_right = given and int(given[1]) == int(terms[1]) + int(terms[2])
    return f"I have checked it.\nVerdict: {'Yes' if is_right else 'No'}"


class ChatApi(FaultyServer):
    def __init__(self, reply=adding, port=0):
        """`reply` gives a text, or fields of the message and `finish_reason`, or a status and an
        error."""
        super().__init__(_Handler, port)
        self.reply, self.requests, self.keys, self.lock = reply, [], set(), threading.Lock()
        self.url = f"{self.origin}/v1"


class _Handler(Handler):
    ROUTES = (("chat", r"(/v1|/v1beta/openai)/chat/completions"),)

    def chat(self, _):
        request, server = json.loads(self.body), self.server
        if isinstance(reply := server.reply(request), tuple):
            return reply[0], {"error": reply[1]}, *reply[2:]
        with server.lock:
            server.requests.append(request)
            server.keys.add(self.headers.get("Authorization"))
        message = {"role": "assistant"} | ({"content": reply} if isinstance(reply, str) else reply)
        choice = {"index": 0, "finish_reason": message.pop("finish_reason", "stop")}
        answer = {
            "id": "chatcmpl-1",
            "object": "chat.completion",
            "created": 0,
            "model": f"{request['model']}-2026-01-01",
            "choices": [choice | {"message": message}],
            "usage": {"prompt_tokens": 20, "completion_tokens": 7, "total_tokens": 27},
        }
        ChatCompletion.model_validate(answer)
        return 200, answer
