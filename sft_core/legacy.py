"""What only a store or an export of an earlier release needs. The rest knows today's formats.

The first release is commit 5619491, and the second 59db194. `tests/release/` has a store of each.

Most of what they wrote needs no code, as a field that was added since has a default. These few
cases stay where the data is read:

    pipeline/pins.py       Their pins may be of format 1.
    store/runs.py          A record of the first may have secrets in its URLs.
    store/models.py        A model of the first has no list of its rows.
    store/samples.py       A sample of the second has no checksum.
    training/              Their checkpoints and adapters may cover other layers than today's.
    pipeline/upgrading.py  Their runs may have trained on rows that have been corrected since.

Five keys keep the names under which they were released: `line` (the track), `witnesses` (the
reference losses), `lesson` (in a `Lineage`), `sources` (a `Source`'s pins), and the column `source`
(a `Row`'s file).
"""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from pydantic import JsonValue

from sft_core.base.digests import digest_of
from sft_core.config.layers import value_at
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import CHAMPION_OF, SampleSettings
from sft_core.config.settings.train import affecting_weights
from sft_core.data.example import verdicts_of
from sft_core.objectives import expected_form
from sft_core.store import Home, Output, Work
from sft_core.store.models import Model, RowForm
from sft_core.store.outputs import MANIFEST, KeyParts, Manifest, part_of, stored_keys
from sft_core.store.runs import RunKeys, RunRecord, all_runs
from sft_core.store.samples import BANK, Origin, Sample
from sft_core.text.turns import end_ids

_ORIGIN = "origin.json"


def equivalent_trainings(home: Home, work: Work, deepspeed: dict[str, JsonValue]) -> list[Work]:
    """The same training under each cache key that it may be stored under, today's first.

    The first release had all of `train.deepspeed` in the key, even what cannot change the weights.
    """
    configs = [affecting_weights(deepspeed), deepspeed]
    configs += [key.settings.get("deepspeed", {}) for _, key in stored_keys(home, "train")]
    alike = {digest_of(each): each for each in configs if affecting_weights(each) == configs[0]}
    return [replace(work, settings=work.settings.but(deepspeed=each)) for each in alike.values()]


def likely_form(recipe: Recipe, card: Path) -> RowForm:
    """The form of the rows that an export of the first release was trained on.

    It does not say, but its model card's example shows whether they came with their own prompts.
    """
    if recipe.data.verdict and card.exists() and b"prompt = row['prompt']" in card.read_bytes():
        return RowForm(kind="pair", verdicts=tuple(verdicts_of(recipe.data.responses)))
    return expected_form(recipe)


@dataclass(frozen=True)
class ReleasedSamples:
    """The samples that the second release stored for one model, so that none is made again.

    Its banks were named without their `Origin`, which has to be told from what else is in the
    store. It kept the solutions of `validation.reasoning` apart, as outputs of a step `solve`.
    """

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
        for folder, key in stored_keys(self.home, "solve"):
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
        keys = (key for _, key in stored_keys(self.home, "sample"))
        if first := next((key for key in keys if key.settings["bank"] == self.key), None):
            tokenizer = self._part("tokenizer", "tokenizer", first.inputs["tokenizer"])
            ends = sorted(end_ids(tokenizer)) if tokenizer else origin.end_tokens
            origin = origin.but(end_tokens=tuple(ends))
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
        for folder, _ in stored_keys(self.home, step):
            files = Manifest.load(folder / MANIFEST).files
            if part_of(folder, files, name).digest == digest and Output.at(folder):
                return folder / name
        return None


def _solved(questions: list[str], solutions: Path) -> Iterator[tuple[str, list[Sample]]]:
    by_problem: dict[int, list[Sample]] = defaultdict(list)
    for row in map(json.loads, solutions.read_bytes().splitlines()):
        own = by_problem[row["problem"]]
        own.append(Sample(0, len(own), row["text"], row["tokens"], row["cut_off"]))
    return ((questions[problem], samples) for problem, samples in by_problem.items())
