"""A model's answer for each row of a file, by the code that renders and scores in validation."""

import json
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from sft_core.base.errors import BadInput, Unusable
from sft_core.config.settings import DataSettings, Recipe
from sft_core.data.example import Example
from sft_core.data.prompt_template import variables_of
from sft_core.data.reading import FileRows, Unanswered
from sft_core.data.row_reader import ReadSettings
from sft_core.data.tables import Row
from sft_core.evaluation.metrics.calibration import probabilities
from sft_core.inference.generation import GenerationJob, Sampling, generate
from sft_core.inference.scoring import ScoreSettings, read_scores, score
from sft_core.model.spec import numerics_for, runtime_for
from sft_core.pipeline import works as steps
from sft_core.store.home import Home
from sft_core.store.models import Model
from sft_core.text.rendering import verdicts_of
from sft_core.text.row_encoder import RowEncoder
from sft_core.text.token_rows import TokenRows, TokenWriter

Prediction = dict[str, Any]


def predict(
    home: Home, now: Recipe, model: Model, file: Path, best: bool, max_new_tokens: int
) -> list[Prediction]:
    """One for each row, in order; or with `best`, one for each question."""
    if not file.is_file():
        raise BadInput(f"There is no file {file}.")
    if best and (not model.form.labelled or model.form.kind == "statement"):
        raise BadInput("Only a verifier can pick the best solution.")
    recipe, records = model.under(now), dict[int, Any]()
    data = _for_answering(model, now.data)
    settings = ReadSettings.taken_from(data, prompt_variables=variables_of(data.prompt_template))
    rows = FileRows(
        settings, file, str(file), 0, records.__setitem__ if best else None, _lack(model)
    )

    found: dict[int, Prediction] = {}
    words, groups = {}, {}
    with TemporaryDirectory() as scratch:
        work = Path(scratch)
        with TokenWriter(work / "rows", with_choices=True) as writer:
            encoder = RowEncoder(
                recipe.but(data=data), model.tokenizer.path, steps.template_name(recipe)
            )
            for row, encoded in encoder.encode(rows):
                if isinstance(encoded, Unusable):
                    found[row.row] = {"rejected": str(encoded)}
                elif isinstance(row, Row):
                    writer.add(row.row, row.group, row.label, encoded)
                    own = Example.model_validate_json(row.body).choices
                    words[row.row], groups[row.row] = own or verdicts_of(data.responses), row.group
        if not groups:
            why = next((f" Row {n}: {each['rejected']}." for n, each in found.items()), "")
            raise BadInput(f"{file} has no row that the model can answer.{why}")
        if model.form.labelled:
            found |= _verdicts(home, recipe, model, work, words)
        else:
            found |= _responses(home, recipe, model, work, max_new_tokens)

    predictions = [{"row": number, **found[number]} for number in sorted(found)]
    return _best(predictions, groups, records) if best else predictions


def _for_answering(model: Model, now: DataSettings) -> DataSettings:
    """The model's own prompt, over the file as today's recipe reads files."""
    own = model.recipe.data
    return own.but(
        **{key: getattr(now, key) for key in ("format", "encoding", "columns")},
        train_on="choice" if own.train_on == "choice" else "response",
        where={},
        group_by=(),
        max_length=None,
        too_long="drop",
    )


def _lack(model: Model) -> Unanswered:
    if model.form.kind == "text":
        return Unanswered((), "No")
    if model.form.kind in ("statement", "graded"):
        return Unanswered(("label",), "No")
    return Unanswered(("response", "output"), (*model.form.verdicts, "No")[0])


def _verdicts(
    home: Home, recipe: Recipe, model: Model, work: Path, words: dict[int, list[str]]
) -> Iterator[tuple[int, Prediction]]:
    (output := work / "scores").mkdir()
    settings = ScoreSettings(model=numerics_for(recipe), max_rows=None)
    score(settings, output, runtime_for(home, recipe), rows=work / "rows", **_paths(model))
    for number, log_likelihoods in read_scores(output).choices.items():
        chances, label = probabilities(log_likelihoods).tolist(), int(log_likelihoods.argmax())
        names = [word.strip() for word in words[number]]
        yield number, {
            "verdict": names[label],
            "label": label,
            "probability": chances[label],
            "probabilities": dict(zip(names, chances, strict=True)),
            "log_odds": float(log_likelihoods[1] - log_likelihoods[0]) if len(names) == 2 else None,
        }  # fmt: skip


def _responses(
    home: Home, recipe: Recipe, model: Model, work: Path, max_new_tokens: int
) -> Iterator[tuple[int, Prediction]]:
    rows = TokenRows(work / "rows")
    job = GenerationJob(
        numerics=numerics_for(recipe),
        runtime=runtime_for(home, recipe),
        sampling=Sampling(max_tokens=max_new_tokens),
        prompts=[rows.prompt(example) for example in range(len(rows))],
        work=work,
        **_paths(model),
    )
    for number, each in zip(rows.examples["id"].tolist(), generate(job), strict=True):
        yield number, {"response": each.text, "tokens": each.tokens, "cut_off": each.cut_off}


def _paths(model: Model) -> dict[str, Any]:
    return {
        name: part.path for name, part in (model.parts | {"tokenizer": model.tokenizer}).items()
    }


def _best(
    predictions: list[Prediction], groups: dict[int, int], records: dict[int, Any]
) -> list[Prediction]:
    """Rows that could not be judged stay in, so that no question vanishes in silence."""
    rivals: dict[object, list[Prediction]] = {}
    for each in predictions:
        rivals.setdefault(groups.get(each["row"], (each["row"],)), []).append(each)
    chosen = [max(each, key=lambda rival: rival.get("log_odds", 0)) for each in rivals.values()]
    return [
        each | {"of": len(among), "input": _as_json(records.get(each["row"]))}
        for each, among in zip(chosen, rivals.values(), strict=True)
    ]


def _as_json(record: Any) -> Any:
    return json.loads(json.dumps(record, default=str), parse_constant=lambda _: None)
