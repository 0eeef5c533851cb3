"""A critic: a verifier that writes a critique, and ends it with its verdict.

It is trained as a chat model is, on critiques whose verdict agrees with the label. Its score is the
probability of Yes after a critique of its own. One that is cut off scores 0, since a policy would
otherwise learn to write what makes the critic run on.

Its scores have the columns `critique`, `critique_tokens` and `critiques_cut_off`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from scipy.special import expit, log_softmax, logsumexp

from sft_core.base.errors import BadInput
from sft_core.config.settings import DataSettings, Recipe
from sft_core.config.settings.data import CRITIQUES
from sft_core.data.example import Example, exchange
from sft_core.data.prompt_template import render_prompt
from sft_core.data.verdicts import parse_critique
from sft_core.metrics import MetricSet
from sft_core.metrics.classification import ACCURACY, CALIBRATION, RANKING, picks
from sft_core.metrics.voting import VOTING
from sft_core.objectives.base import EncodedQuery, Generated, Inference, Prediction, Quotation
from sft_core.objectives.classifier import in_words
from sft_core.objectives.verifier import SolutionVerifier
from sft_core.reports.sections import Examples, Table, named_texts
from sft_core.store.models import RowForm

VERDICTS = ("No", "Yes")
MARKER = "Verdict:"
# These come first in a prompt, where all the rows of a batch share them.
ASK = f'Check the solution. End with "{MARKER} Yes" if it is right, or else "{MARKER} No".\n\n'
ASK_FOR_THE_STEP = (
    'Check each step. If one is wrong, end with "First wrong step:", its number, and '
    f'"{MARKER} No". If none is, end with "{MARKER} Yes".\n\n'
)
# The log-probabilities of No and Yes after a critique that is cut off. The second rounds to 0.
_CUT_OFF = np.array([0.0, -1000.0])
# For a model that was trained on no critique, such as a base model in `sft eval`.
_USUAL_TOKENS = 1024
# GenRM's. With 0, all votes would be alike.
_TEMPERATURE_OF_VOTES = 0.7
_SHOWN_OF_EACH, _AT_EACH_END = 2, 900


def _prompt(example: Example, prompt_template: str) -> str:
    """Teachers get it too. Nothing in it depends on the label."""
    if not example.steps:
        return ASK + render_prompt(prompt_template, example.fields)
    numbered = (
        step if step.startswith(heading := f"Step {number}:") else f"{heading} {step}"
        for number, step in enumerate(example.steps, start=1)
    )
    fields = example.fields | {"solution": "\n\n".join(numbered)}
    return ASK_FOR_THE_STEP + render_prompt(prompt_template, fields)


def token_limit(form: RowForm, recipe: Recipe) -> int:
    """No token is shorter than a byte, so by default each trained critique would fit."""
    usual = min(form.critique_bytes or _USUAL_TOKENS, recipe.data.max_length or np.inf)
    return recipe.validation.critique_tokens or int(usual)


def _up_to_the_verdict(written: str) -> str:
    """Its last one, as it may have quoted the solution's. If it gave none, it is asked for one."""
    before, marker, after = written.rpartition(MARKER)
    return before + marker if marker and len(after.split()) <= 2 else f"{written}\n\n{MARKER}"


def _lengths(scores: pd.DataFrame) -> dict[str, float]:
    if "critique_tokens" not in scores:  # The champion is a verifier of another kind.
        return {}
    names = {"tokens_per_verdict": "critique_tokens", "critiques_cut_off": "critiques_cut_off"}
    return {metric: scores[column].mean() for metric, column in names.items()}


LENGTHS = MetricSet(
    _lengths,
    ("tokens_per_verdict", "critiques_cut_off"),
    {
        "tokens_per_verdict": "Tokens written for a verdict",
        "critiques_cut_off": "Critiques that are cut off",
    },
)


class Critic(SolutionVerifier):
    name = "critic"
    needs = "rows with a `question`, a `solution` and a `label`"
    metric_sets: ClassVar[tuple[MetricSet, ...]] = (ACCURACY, LENGTHS, RANKING, VOTING, CALIBRATION)
    trained_share = 1
    has_critiques = True

    def check(self, recipe: Recipe) -> None:
        super().check(recipe)
        for source, own in recipe.data.sampling.items():
            if own.keep not in ("mixed", "all"):
                key = recipe.data.sample_key(source)
                raise BadInput(f"objective: critic needs graded solutions. Set {key}.keep=mixed.")
        teachers = recipe.data.critiques
        if teachers and (teachers.grader != "answer" or teachers.judge or teachers.keep == "pairs"):
            raise BadInput(
                f"{CRITIQUES} takes no grader, judge or pairs. A critique is kept if it agrees "
                "with its row's label."
            )

    def separator(self, form: RowForm, data: DataSettings) -> str | None:
        """Steps are numbered for it only if they were in training."""
        return data.step_separator if form.in_steps else None

    def render(self, example: Example, prompt_template: str, responses: Sequence[str]) -> Example:
        response = f"{example.critique}\n\n{MARKER} {VERDICTS[example.label or 0]}".lstrip()
        return example.but(messages=exchange(_prompt(example, prompt_template), response))

    def answer(
        self, model: Inference, queries: Sequence[EncodedQuery], form: RowForm, recipe: Recipe
    ) -> list[Prediction]:
        votes, limit = recipe.validation.votes, token_limit(form, recipe)
        queries = [each._replace(max_new_tokens=each.max_new_tokens or limit) for each in queries]
        written = model.generate(queries, votes, _TEMPERATURE_OF_VOTES * (votes > 1))
        asked: dict[int, EncodedQuery] = {}
        for at, critique in enumerate(written):
            start = _up_to_the_verdict(critique.text)
            endings = [f"{start} {verdict}" for verdict in VERDICTS]
            if not critique.cut_off and (query := model.choosing(queries[at // votes], endings)):
                asked[at] = query
        found = dict(zip(asked, model.log_likelihoods(list(asked.values())), strict=True))
        verdicts = [(each, found.get(at)) for at, each in enumerate(written)]
        return [self._voted(verdicts[at : at + votes]) for at in range(0, len(written), votes)]

    def _voted(self, verdicts: Sequence[tuple[Generated, np.ndarray | None]]) -> Prediction:
        """Each critique comes with the log-likelihoods of No and Yes, unless it was cut off."""
        chances = np.array([_CUT_OFF if it is None else log_softmax(it) for _, it in verdicts])
        prediction = in_words(self.predict(logsumexp(chances, 0)), VERDICTS)
        critiques: list[Prediction] = [
            {
                "critique": parse_critique(written.text).text,
                "score": float(expit(yes - no)),
                "tokens": written.tokens,
                "cut_off": found is None,
            }
            for (written, found), (no, yes) in zip(verdicts, chances, strict=True)
        ]
        whole = [each for each in critiques if not each["cut_off"]]
        agreeing = [each for each in whole if (each["score"] > 0.5) == prediction["label"]]
        return prediction | {
            "critique": (agreeing or whole or critiques)[0]["critique"],
            "tokens": sum(written.tokens for written, _ in verdicts),
            "cut_off": not whole,
            **({"critiques": critiques} if len(critiques) > 1 else {}),
        }

    def completed(
        self, scores: pd.DataFrame, recipe: Recipe, answers: Callable[[], list[Prediction]]
    ) -> pd.DataFrame:
        found = answers()
        votes = [each.get("critiques", [each]) for each in found]
        return scores.assign(
            choices=[log_softmax([0, each["log_odds"]]) for each in found],
            critique=[each["critique"] for each in found],
            critique_tokens=[each["tokens"] for each in found],
            critiques_cut_off=[np.mean([each["cut_off"] for each in own]) for own in votes],
        )

    def tables(self, scores: pd.DataFrame, form: RowForm, data: DataSettings) -> Iterator[Table]:
        yield from super().tables(scores, form, data)
        rows = [
            (name, *(f"{it:,.0f}" for it in (len(own), own.mean(), own.median(), own.max())))
            for name, own in scores.critique_tokens.groupby(_verdicts(scores))
        ]
        yield Table("Tokens for each verdict", ("Verdict", "Rows", "Mean", "Median", "Most"), rows)

    def quotation(self, scores: pd.DataFrame) -> Quotation:
        kinds = _verdicts(scores) + scores.label.map({0: ", of a wrong", 1: ", of a right"})
        shown = kinds.groupby(kinds).head(_SHOWN_OF_EACH).sort_values(kind="stable")

        def section(row: int, place: str, example: Example) -> Examples:
            parts = {name: example.fields[name] for name in ("question", "solution")}
            parts["critique"] = scores.critique[row]
            caption = f"{shown[row]} solution, with {scores.predicted_score[row]:.3f}: {place}"
            return Examples([(caption, named_texts(parts.items(), _AT_EACH_END))])

        return Quotation("Critiques to read", shown.index.tolist(), section)

    def label_names(self, form: RowForm, data: DataSettings) -> Sequence[str]:
        return VERDICTS

    def row_fields(self, row: Mapping[str, Any]) -> dict[str, Any]:
        own = {name: row[name] for name in ("critique", "critique_tokens") if name in row}
        return super().row_fields(row) | own

    def card_choices(self, form: RowForm, data: DataSettings) -> None:
        return None

    def card_code(self, form: RowForm, recipe: Recipe) -> dict[str, Any]:
        return {
            "ask": ASK_FOR_THE_STEP if form.in_steps else ASK,
            "marker": MARKER,
            "verdicts": VERDICTS,
            "critique_tokens": token_limit(form, recipe),
        }

    def card_row(self, form: RowForm, data: DataSettings) -> dict[str, str]:
        numbered = {"solution": "Step 1: 7 + 5 = 12.\n\nStep 2: The answer is 12."}
        return super().card_row(form, data) | (numbered if form.in_steps else {})


def _verdicts(scores: pd.DataFrame) -> pd.Series:
    return picks(scores).map(VERDICTS.__getitem__).mask(scores.critiques_cut_off == 1, "Cut off")
