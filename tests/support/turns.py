"""Turns of a conversation, as OpenAI's API writes them."""

import json

_CITY = {"type": "string", "description": "Its name"}
TOOL = {
    "type": "function",
    "function": {
        "name": "weather",
        "description": "Looks at the sky",
        "parameters": {"type": "object", "properties": {"city": _CITY}, "required": ["city"]},
    },
}


def system(text):
    return {"role": "system", "content": text}


def user(text):
    return {"role": "user", "content": text}


def answer(text):
    return {"role": "assistant", "content": text}


def call(*cities):
    functions = ({"name": "weather", "arguments": json.dumps({"city": city})} for city in cities)
    calls = [
        {"id": f"call0000{number}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": None, "tool_calls": calls}


def result(content="9 mm"):
    return {"role": "tool", "tool_call_id": "call00000", "name": "weather", "content": content}
