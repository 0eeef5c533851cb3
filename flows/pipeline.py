"""The whole pipeline."""

from typing import Annotated, Any

from prefect import flow
from prefect.states import State
from pydantic import WithJsonSchema

import tasks
from sft_core.config.recipe import Request
from sft_core.config.steps import StepName
from tasks.run import Run

# Prefect's form cannot edit an object of unknown keys, but shows a JSON editor for untyped values.
Overrides = Annotated[
    dict[str, Any] | None,
    WithJsonSchema({"not": {"type": ["string", "number", "boolean", "array"]}}),
]


@flow(name="sft", persist_result=False)
def sft(
    recipe: str = "cot-verify",
    demo: bool = False,
    model: str | None = None,
    data: str | list[str] | None = None,
    repo_id: str | None = None,
    overrides: Overrides = None,
    until: StepName | None = None,
    resumes: str | None = None,
    settings: str = "",
) -> State:
    """Fine-tune a model, and publish it if it is no worse than the current champion.

    Args:
        recipe: A built-in recipe's name, or the path of a YAML file.
        demo: Use the recipe's small size, which runs on a CPU.
        model: A base model to use instead of the recipe's, on the Hub or in a folder.
        data: Data to use instead of the recipe's: a Hub dataset, file, folder, glob or URL.
        repo_id: The Hub repository to publish to.
        overrides: Settings as JSON, such as {"train": {"epochs": 1}} or {"train.epochs": 1}.
        until: Stop after this step.
        resumes: The id of an earlier run, whose exact data and base model this run reuses.
        settings: Settings such as train.epochs=1, one on each line. They win over overrides.
    """
    request = Request(
        recipe=recipe, demo=demo, model=model, data=data, repo_id=repo_id, overrides=overrides
    )
    run = Run(request, until, resumes, settings)
    with run.recorded():
        pins = tasks.pin(run)  # Records the exact versions of the data and the base model.
        inputs = tasks.download(run, pins)
        inputs = tasks.sample(run, inputs)  # These two need `sample` or `critiques`.
        inputs = tasks.grade(run, inputs)
        examples = tasks.balance(run, inputs)  # Also drops repeats, and holds rows out.
        text = tasks.template(run, inputs, examples)
        tokens = tasks.tokenize(run, inputs, text)
        trained = tasks.train(run, inputs, tokens)
        validation = tasks.validate(run, inputs, examples, trained)
        if validation.falls_back:  # The gate has refused an increment, so train in full.
            trained = tasks.train(run, inputs, tokens, validation)
            validation = tasks.validate(run, inputs, examples, trained)
        tasks.publish(run, inputs, examples, trained, validation)  # Only if the gate allows.
    return run.state
