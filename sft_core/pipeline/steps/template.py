"""The template step."""

from sft_core.pipeline.data_checks import check_rejections
from sft_core.pipeline.step import Context, RunContext, step
from sft_core.pipeline.steps.download import Downloaded
from sft_core.store import Output
from sft_core.text.profile import Profile
from sft_core.text.rendering import check_options
from sft_core.text.steps import template_stream, template_work


@step(needs=["grade", "balance"])
def template(run: Context, inputs: Downloaded, examples: Output) -> Output:
    """Render each row as the model will see it."""
    return run.do(template_work(run.recipe, inputs.table(examples.part("rows")), inputs.tokenizer))


template.previews(template_stream)


@template.checks
def _check(run: RunContext, text: Output, inputs: Downloaded, examples: Output) -> None:
    check_options(run.recipe.model.template_options, Profile.read(inputs.tokenizer.path))
    check_rejections(run, text)
