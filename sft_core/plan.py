"""What a run would do and why, from the store alone: nothing is built."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import computed_field

from sft_core import pins, steps
from sft_core.errors import excerpt
from sft_core.frozen import Frozen
from sft_core.recipe import Resolved, known_keys
from sft_core.release.export import model_id
from sft_core.store.champions import read_champions
from sft_core.store.home import Home
from sft_core.store.outputs import UNBUILT, KeyParts, Output, Part, Work
from sft_core.store.runs import RunKeys, all_runs
from sft_core.validation.validate import validate

Status = Literal["cached", "run", "depends", "skipped"]

_INPUT_NAMES = {"rows": "the rows", "holdout": "the held-out rows", "adapter": "the model"}
_KEY_NAMES = {"sources": "the data", "prompt_variables": "the columns of data.prompt_template"}


class PlannedStep(Frozen):
    name: str
    status: Status
    """`depends`: it runs only if a step before it turns out something new."""
    reasons: tuple[str, ...] = ()

    @computed_field  # type: ignore[prop-decorator]
    @property
    def cached(self) -> bool:
        return self.status == "cached"


class _Missing(Exception):
    pass


class _Planner:
    def __init__(self, home: Home, resolved: Resolved) -> None:
        self._home, self._last = home, _last_keys(home, resolved)
        self.steps: dict[str, PlannedStep] = {}

    def find(self, step: str, work: Work) -> Output | None:
        waiting = UNBUILT in work.inputs.values()
        found = None if waiting else work.find(self._home)
        if found:
            self.note(step, "cached")
        elif reasons := list(self._reasons(work)):
            self.note(step, "run", *reasons)
        else:
            self.note(step, "depends", "runs if the steps before it give something new")
        return found

    def part(self, step: str, work: Work, name: str) -> Part:
        found = self.find(step, work)
        return found.part(name) if found else UNBUILT

    def note(self, step: str, status: Status, *reasons: str) -> None:
        earlier = self.steps.get(step, PlannedStep(name=step, status=status))
        self.steps[step] = PlannedStep(
            name=step,
            status=status if earlier.cached else earlier.status,
            reasons=tuple(dict.fromkeys((*earlier.reasons, *reasons))),
        )

    def _reasons(self, work: Work) -> Iterator[str]:
        now, last = work.key_parts, self._last.get(work.step)
        if last is None:
            yield "it has not run before"
            return
        if now == last:
            yield "its output is missing or damaged"
        if now.version != last.version:
            yield "its code or a library changed"
        old, new = dict(_flat(last.settings)), dict(_flat(now.settings))
        for key in sorted(old.keys() | new.keys()):
            if old.get(key) != new.get(key):
                yield _changed(work.step, key, old.get(key), new.get(key))
        for name, digest in now.inputs.items():
            if digest and digest != last.inputs.get(name):
                yield f"{_INPUT_NAMES.get(name, f'the {name}')} changed"


def plan(home: Home, resolved: Resolved) -> list[PlannedStep]:
    recipe, planner = resolved.recipe, _Planner(home, resolved)
    pinned = pins.pin(recipe)
    rows = planner.part("download", steps.rows(recipe, pinned), "rows")
    tokenizer = planner.part("download", steps.tokenizer(recipe, pinned), "tokenizer")
    weights = planner.part("download", steps.weights(pinned.model), "weights")
    inputs = steps.Downloaded(rows, (), pinned.model, tokenizer, weights)

    examples = planner.find("balance", steps.balance(recipe, rows, ()))
    text = planner.part(
        "template", steps.template(recipe, _part(examples, "rows"), tokenizer, ()), "rows"
    )
    tokens = planner.find("tokenize", steps.tokenize(recipe, text, tokenizer, ()))
    work = steps.train(recipe, inputs, _part(tokens, "train"), _part(tokens, "holdout"), home.root)
    trained = planner.find("train", work)

    def find_or_stop(work: Work) -> Output:
        if found := planner.find("validate", work):
            return found
        raise _Missing

    try:
        if not (examples and tokens and trained):
            certain = planner.steps["train"].status == "run"
            planner.note(
                "validate", "run" if certain else "depends", "scores the model, if it is new"
            )
            raise _Missing
        decision = validate(
            home, resolved, inputs, examples, tokens, trained, find_or_stop
        ).decision
    except _Missing:
        planner.note("publish", "depends", "runs if the gate promotes the model")
        return list(planner.steps.values())

    planner.note("validate", "cached")
    champion, repo_id = read_champions(home, resolved.line).current, recipe.publish.repo_id
    if not decision.promoted:
        planner.note("publish", "skipped", decision.reason)
    elif not champion or champion.id != model_id(trained, weights):
        planner.note("publish", "run", decision.reason)
    elif repo_id and not (champion.published and champion.published.repo_id.endswith(repo_id)):
        planner.note("publish", "run", f"the champion is not yet in {repo_id}")
    else:
        planner.note("publish", "skipped", decision.reason)
    return list(planner.steps.values())


def _part(output: Output | None, name: str) -> Part:
    return output.part(name) if output else UNBUILT


def _last_keys(home: Home, resolved: Resolved) -> dict[str, KeyParts]:
    """For each kind of work, its key in the last run of this line, or else of this recipe."""
    runs = [run for run in all_runs(home) if run.recipe == resolved.recipe.name]
    keys: dict[str, KeyParts] = {}
    for run in sorted(runs, key=lambda run: run.line != resolved.line):
        if (file := home.runs / run.id / "keys.json").exists():
            keys = RunKeys.load(file).keys | keys
    return keys


def _flat(settings: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in settings.items():
        if isinstance(value, dict):
            yield from _flat(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value


def _changed(step: str, key: str, old: Any, new: Any) -> str:
    if key in _KEY_NAMES:
        return f"{_KEY_NAMES[key]} changed"
    section = {"train": "train", "score": "validation", "tokenizer": "model", "weights": "model"}
    full = f"{section.get(step, 'data')}.{key}"
    is_key = any(
        full == known or full.startswith(f"{known}.") for known in known_keys() if "." in known
    )
    return f"{full if is_key else key} changed from {excerpt(old, 40)} to {excerpt(new, 40)}"
