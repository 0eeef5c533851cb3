"""Finding the samples that release 59db194 stored, so that none is made again.

Its banks were named without their `Origin`, which has to be told from what else is in the store.
It kept the solutions of `validation.reasoning` apart, as outputs of a step called `solve`.
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from sft_core.base.errors import Failure
from sft_core.base.frozen import Document
from sft_core.config.layers import value_at
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import CHAMPION_OF, SampleSettings
from sft_core.store import Home, Output
from sft_core.store.models import Model
from sft_core.store.outputs import MANIFEST, KeyParts, Manifest, part_of
from sft_core.store.runs import RunKeys, RunRecord, all_runs
from sft_core.store.samples import BANK, Sample
from sft_core.text.turns import end_ids

_ORIGIN = "origin.json"


class Origin(Document):
    """What decides a bank's samples, beside the model's weights and the sampling settings."""

    end_tokens: tuple[int, ...]
    is_endpoint: bool
    """Nothing shows which model is behind an endpoint, so it never speaks for one of ours."""
    command: str | None

    @property
    def key(self) -> list[object]:
        return [self.end_tokens, self.is_endpoint, self.command]


@dataclass(frozen=True)
class ReleasedSamples:
    home: Home
    model: Model
    origin: Origin
    key: str
    """What the release called the model's bank."""

    def bank_for(self, key: str) -> str:
        """The released bank's key if that has this origin, and else the given one."""
        folder = self.home.samples(self.key)
        if self.home.samples(key).exists() or not (folder / BANK).exists():
            return key
        origin = Origin.at(folder / _ORIGIN) or self._inferred_origin()
        return self.key if origin == self.origin else key

    def keep(self, key: str) -> None:
        """Note the origin of a released bank that is in use, as `sft gc` deletes the evidence."""
        if key == self.key:
            self.origin.save(self.home.samples(key) / _ORIGIN)

    def solutions(
        self, settings: SampleSettings, recipe: Recipe
    ) -> Iterator[tuple[str, list[Sample]]]:
        """Each question that the model solved with these settings, and its samples."""
        if settings.system or settings.prefill or settings.top_k or settings.seed:
            return
        sampling = settings.model_dump(
            mode="json", include={"max_tokens", "temperature", "top_p", "stop"}
        )
        is_served = bool(self.origin.is_endpoint or self.origin.command)
        wanted = {
            "sampling": sampling,
            "instruction": settings.instruction,
            "served": is_served,
            "serve": self.origin.command,
            "template_options": recipe.model.template_options or None,
        }
        for folder, key in self._outputs("solve"):
            is_wanted = (
                all(key.settings.get(name) == value for name, value in wanted.items())
                and key.version == ("2" if is_served else "1")
                and key.settings["model"].get("quantize") == recipe.model.quantize
                and self._is_by_the_model(key)
            )
            listed = is_wanted and self._part("problems", "questions.json", key.inputs["questions"])
            if listed and Output.at(folder):
                yield from _solved(json.loads(listed.read_bytes()), folder / "solutions.jsonl")

    def _inferred_origin(self) -> Origin:
        """Where the store no longer says, the bank is taken to be as this model's is today."""
        origin = self.origin.but(command=None)
        uses = (key for _, key in self._outputs("sample") if key.settings["bank"] == self.key)
        if first := next(uses, None):
            tokenizer = self._part("tokenizer", "tokenizer", first.inputs["tokenizer"])
            origin = (
                origin.but(end_tokens=tuple(sorted(end_ids(tokenizer)))) if tokenizer else origin
            )
        runs = [it for it in all_runs(self.home) if self.key in RunKeys.of(self.home, it.id).used]
        return origin.but(is_endpoint=any(map(self._asks_an_endpoint, runs))) if runs else origin

    def _asks_an_endpoint(self, run: RunRecord) -> bool:
        """For this model. A folder may have moved, so only its last part is compared."""
        data = value_at(run.settings, ("data",)) or {}
        samples = [each.get("sample") or {} for each in (data, *data.get("sources", {}).values())]
        base = None if self.model.trained else Path(self.model.base.name).name
        names = (name for each in samples if each.get("endpoint") for name in each["models"])
        return any(name.startswith(CHAMPION_OF) or Path(name).name == base for name in names)

    def _is_by_the_model(self, key: KeyParts) -> bool:
        """A server was given an adapter merged into its base."""
        own = {name: part.digest for name, part in self.model.parts.items()}
        used = {name: it for name, it in key.inputs.items() if name in ("weights", "adapter")}
        merged = self._part("merge", "model", key.inputs["weights"]) if used != own else None
        used = Manifest.load(merged.parent / MANIFEST).key.inputs if merged else used
        return used == own and key.inputs["tokenizer"] == self.model.tokenizer.digest

    def _part(self, step: str, name: str, digest: str) -> Path | None:
        for folder, _ in self._outputs(step):
            files = Manifest.load(folder / MANIFEST).files
            if part_of(folder, files, name).digest == digest and Output.at(folder):
                return folder / name
        return None

    def _outputs(self, step: str) -> Iterator[tuple[Path, KeyParts]]:
        """Oldest first."""
        found = []
        for file in self.home.output(step, "").glob(f"*/{MANIFEST}"):
            with suppress(Failure, OSError):  # It is from a newer sft, or was just deleted.
                if manifest := Manifest.at(file):
                    found.append((file.stat().st_mtime_ns, file.parent, manifest.key))
        return ((folder, key) for _, folder, key in sorted(found))


def _solved(questions: list[str], solutions: Path) -> Iterator[tuple[str, list[Sample]]]:
    by_problem: dict[int, list[Sample]] = defaultdict(list)
    for row in map(json.loads, solutions.read_bytes().splitlines()):
        own = by_problem[row["problem"]]
        own.append(Sample(0, len(own), row["text"], row["tokens"], row["cut_off"]))
    return ((questions[problem], samples) for problem, samples in by_problem.items())
