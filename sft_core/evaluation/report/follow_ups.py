"""The commands that someone who has seen a run's outcome is likely to want, ready to paste."""

import json
import shlex
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sft_core.store.runs import RunRecord


def follow_ups(record: "RunRecord") -> dict[str, str]:
    """Each command, under what it is for."""
    run, gate = record.id[:8], record.gate
    if record.interrupted and not record.resumable_by:
        return {"To go on from its last checkpoint": f"sft resume {run}"}
    if not (gate and record.request) or record.state == "failed":
        return {}
    recipe = _recipe_and_options(record)
    if not gate.promoted or record.request.get("until") == "validate":
        return {
            "To try it": f"sft predict {recipe} --run {run} --input FILE",
            "To promote it by hand": f"sft promote {run}",
        }
    commands = {"To use it": f"sft predict {recipe} --input FILE"}
    if gate.verdict == "promoted" and gate.comparisons[0].against == "champion":
        commands["To undo this, while it is the champion"] = f"sft rollback {recipe}"
    return commands


def named_options(request: dict[str, Any]) -> list[str]:
    """A request as the words of a command, but for its overrides."""
    words = [request["recipe"], *(["--demo"] if request["demo"] else [])]
    for name in ("model", "data", "repo_id"):
        values = request[name] or []
        for value in [values] if isinstance(values, str) else values:
            words += [f"--{name.replace('_', '-')}", value]
    return words


def _recipe_and_options(record: "RunRecord") -> str:
    """Only the options that decide the run's track, and where its champion is published."""
    request, words = record.request, named_options(record.request)
    for name, value in (request["overrides"] or {}).items():
        if name in ("name", "model", "data", "publish"):
            words += ["--set", f"{name}={json.dumps(value, ensure_ascii=False)}"]
    return shlex.join(words)
