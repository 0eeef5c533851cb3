"""Today's interface, a line for each name. `documented.txt` has those that a manual has shown."""

import inspect
import json

import typer

import sft
from deployments.cli import app
from flows.pipeline import sft as flow
from sft import tasks
from sft_core.config.recipe import built_in_names
from sft_core.config.settings import Recipe
from sft_core.serving.loaded_model import LoadedModel


def interface():
    return sorted({*_commands(), *_recipe_keys(), *_python(), *_deployments()})


def _commands():
    for name, command in typer.main.get_command(app).commands.items():
        flags = {each: each.opts[0] for each in command.params if each.opts[0].startswith("-")}
        needed = [flags.get(each, "ARGUMENT") for each in command.params if each.required]
        yield " ".join(["sft", name, *needed])
        yield from (f"sft {name} [{flag}]" for each in flags for flag in each.opts)


def _recipe_keys():
    schema = Recipe.model_json_schema()

    def walk(node, key):
        if "default" in node and not isinstance(node["default"], dict):
            yield f"key {key} defaults to {json.dumps(node['default'])}"
        if "$ref" in node:
            yield from walk(schema["$defs"][node["$ref"].rpartition("/")[2]], key)
        if "type" in node:
            yield f"key {key} takes {node['type']}"
        for value in node.get("enum", [node["const"]] if "const" in node else []):
            yield f"key {key} takes {json.dumps(value)}"
        for name, child in node.get("properties", {}).items():
            yield from walk(child, f"{key}.{name}".lstrip("."))
        for child in node.get("anyOf", ()):
            yield from walk(child, key)
        for inside in ("items", "propertyNames", "additionalProperties"):
            if isinstance(node.get(inside), dict):
                yield from walk(node[inside], f"{key}[]")

    return walk(schema, "")


def _python():
    for module in (sft, tasks):
        for name in module.__all__:
            thing, called = getattr(module, name), f"{module.__name__}.{name}"
            yield called
            if inspect.isclass(thing):
                yield from _members(thing, called)
            if not (inspect.isclass(thing) and issubclass(thing, Exception)):
                yield from _parameters(thing, called)
    yield from _members(LoadedModel, "a loaded model")


def _members(kind, called):
    for name, member in inspect.getmembers_static(kind):
        if not name.startswith(("_", "model_")):
            yield f"{called}.{name}"
            if inspect.isfunction(member):
                yield from _parameters(member, f"{called}.{name}")


def _parameters(function, called):
    """A parameter has a line for each way in which a caller may pass it, or leave it out."""
    parameters = inspect.signature(function).parameters
    for place, each in enumerate(parameters[name] for name in parameters if name != "self"):
        if each.kind == each.VAR_KEYWORD:
            yield f"{called}(**)"
            continue
        yield f"{called}({each.name}=)"
        if each.kind != each.KEYWORD_ONLY:
            yield f"{called}({each.name}) at {place}"
        if each.default is not each.empty:
            yield f"{called}({each.name}) is optional"


def _deployments():
    yield from (f"deployment {flow.name}/{name}" for name in built_in_names())
    yield from _parameters(flow.fn, "deployment ")
