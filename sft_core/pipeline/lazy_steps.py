"""The steps outside a flow: their work, but no checks, retries or run record."""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sft_core.base.errors import BadInput
from sft_core.base.locations import is_local
from sft_core.config.recipe import Resolved
from sft_core.config.settings import Recipe
from sft_core.config.steps import STEPS, StepName, reaches
from sft_core.data.tables import Row, SetAside
from sft_core.evaluation.evaluate import EvalData
from sft_core.model.files import fetch_weights, start_work, weights_work
from sft_core.pipeline.pins import PINS, Pins, pin_all
from sft_core.pipeline.step import Step, built_in_step
from sft_core.store import NOTHING, Do, Home, Output, Part, Work
from sft_core.store.models import ModelRecord
from sft_core.store.outputs import MANIFEST, Manifest
from sft_core.text.encoding import EncodedRow


class LazySteps:
    """`steps["tokenize"]` is that step's result. It is worked out when it is first asked for,
    after the steps that it needs. `do` decides whether work is really done, or only looked up."""

    def __init__(
        self, home: Home, resolved: Resolved, do: Do, until: str | None = None, **results: Any
    ) -> None:
        self.home, self.resolved, self.recipe = home, resolved, resolved.recipe
        self.do, self._until = do, until
        self._results = results | {"pin": results.get("pin") or pin_all(home, resolved)}
        self.latest = {name: each for name, each in results.items() if isinstance(each, Output)}

    def __getitem__(self, name: str) -> Any:
        if name not in self._results:
            step = built_in_step(name)
            arguments = [self[each] for each in step.needs]
            is_ours = step.is_part_of(self)
            self._results[name] = self.perform(step, *arguments) if is_ours else arguments[0]
            if isinstance(result := self._results[name], Output):
                self.latest[name] = result
        return self._results[name]

    def perform(self, step: Step[..., Any], *arguments: Any) -> Any:
        return step.work(self, *arguments)

    def reaches(self, step: StepName) -> bool:
        return reaches(self._until, step)


class Rehearsal(LazySteps, ExitStack):
    """The data steps of the next run, done `without_storing`, each when it is first asked for."""

    def __init__(self, home: Home, resolved: Resolved, pins: Pins) -> None:
        ExitStack.__init__(self)
        LazySteps.__init__(self, home, resolved, self._noting, until="tokenize", pin=pins)
        self.versions: dict[str, str] = {}
        """Of each kind of work so far."""

    @cached_property
    def starting_point(self) -> dict[str, Part | None]:
        """The download step's `weights` and `start`, of which only the digests can be relied on."""
        pins, start = self["pin"], None
        if pins.start:
            copy = of_any_version(self.home, start_work(pins.start.model))
            start = (copy or NOTHING).part("start")
        return {"weights": self._do(weights_work(pins.model)).part("weights"), "start": start}

    @cached_property
    def _do(self) -> Do:
        root = self.home.root
        return self.enter_context(without_storing(self.home, root if root.exists() else None))

    def _noting(self, work: Work) -> Output:
        self.versions[work.step] = work.version
        return self._do(work)


def held_out_of(home: Home, today: Resolved, do: Do, model: ModelRecord, run: str) -> EvalData:
    """The rows that this run validated its model on, or if those are gone, today's."""

    def suite(resolved: Resolved, pins: Pins | None) -> EvalData:
        steps = LazySteps(home, resolved, do, until="balance", pin=pins)
        return steps["grade"].suite(resolved.recipe, steps["balance"])

    if pins := Pins.stored(home, home.runs / run / PINS):
        with suppress(BadInput):
            return suite(today.but(recipe=model.recipe), pins)
    return suite(today, None)


@contextmanager
def without_storing(home: Home, scratch_in: Path | None = None) -> Iterator[Do]:
    """A `do` that takes what the store has, and does other work in a scratch folder. It downloads
    no weights, and gives only the digests of those that were fetched before."""

    def do(work: Work) -> Output:
        if found := work.find(home):
            return found
        if work.function is fetch_weights and not is_local(work.key_parts.settings["name"]):
            return of_any_version(home, work) or NOTHING
        return work.do(Home(Path(scratch)), reusing=home)

    with TemporaryDirectory(dir=scratch_in) as scratch:
        yield do


def of_any_version(home: Home, work: Work) -> Output | None:
    """What any version of sft stored for this work. Its files are not checked."""
    for file in home.output(work.step, "").glob(f"*/{MANIFEST}"):
        manifest = Manifest.at(file)
        if manifest and manifest.key.but(version=work.version) == work.key_parts:
            return Output(folder=file.parent, manifest=manifest, cached=True)
    return None


def streamed(
    recipe: Recipe, tokenizer: Path, rows: Iterable[Row | SetAside]
) -> Iterator[EncodedRow]:
    """The rows as the model sees them: through each step that declares a preview."""
    stream: Any = rows
    for step in map(built_in_step, STEPS[: STEPS.index("train")]):
        if step.preview:
            stream = step.preview(recipe, tokenizer, stream)
    return stream
