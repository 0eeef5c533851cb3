"""The tokenize step."""

from collections.abc import Callable
from functools import partial

from sft_core.base.errors import BadInput
from sft_core.data.row_stats import RowStats
from sft_core.data.source import RowTable
from sft_core.evaluation.rereading import check_frame
from sft_core.evaluation.scoring import Evaluator, NoReadableRow
from sft_core.model.files import load_champion
from sft_core.objectives import form_of, judges_steps, objective_for
from sft_core.pipeline.data_checks import (
    check_rejections,
    check_sources,
    check_tokenized,
    summarize,
)
from sft_core.pipeline.step import Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.store import Output, Part
from sft_core.store.champions import held_champions
from sft_core.text.report import data_report
from sft_core.text.steps import tokenize_stream, tokenize_work


@step(needs=["grade", "template"])
def tokenize(run: Context, inputs: Downloaded, text: Output) -> Output:
    """Turn the text into token ids, and the spans of them that carry the loss."""
    return run.do(tokenize_work(run.recipe, inputs.table(text.part("rows")), inputs.tokenizer))


tokenize.previews(tokenize_stream)


@tokenize.checks
def _check(run: RunContext, tokens: Output, inputs: Downloaded, text: Output) -> None:
    outputs = check_rejections(run, tokens)
    summary = summarize(run, inputs.data.source, inputs.overlap, outputs)
    run.update(data=summary)
    report = data_report(outputs, inputs.tokenizer.path, summary)
    run.show("data-report", "What became of the rows", report)
    check_tokenized(tokens, by_step=judges_steps(run.recipe))
    if run.recipe.train.keep_best and not RowStats.of(tokens).selection:
        raise BadInput(
            "Every row that was set aside for train.keep_best is too long or unusable. Add rows, "
            "raise data.holdout, or turn it off."
        )
    check_sources(summary, inputs.overlap)
    if inputs.sets and run.reaches("validate") and run.recipe.faces_gate:
        form = form_of(run.recipe, run.latest["balance"])
        prompts = objective_for(run.recipe, form).ready_made(form, run.recipe.data)
        for table in inputs.sets.values():
            check_frame(prompts, table, "The model")
        check_sets(Evaluator(run.home, run.recipe, run.do_ahead), run.resolved.track, inputs)


def check_sets(evaluator: Evaluator, track: str, inputs: Downloaded) -> None:
    """This run's model and the champion will both score each named set, so find out before training
    whether both can read it. Validation then finds these tokens in the store."""

    def check(who: str, tokens_of: Callable[[RowTable], Part]) -> None:
        for name, table in inputs.sets.items():
            try:
                tokens_of(table)
            except NoReadableRow as error:
                raise BadInput(
                    f"validation.sets.{name}: {who} cannot read {error.details}. "
                    "Fix the set or leave it out, and retry."
                ) from None

    check("the model", partial(evaluator.tokenized, evaluator.recipe, inputs.tokenizer))
    with held_champions(evaluator.home, track) as champions:
        if current := champions.current:
            champion = load_champion(evaluator.home, track, current, evaluator.do, inputs.weights)
            check("the champion", partial(evaluator.tokens, champion))
