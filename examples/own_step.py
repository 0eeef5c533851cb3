"""The pipeline with one more step, which refuses to train on more tokens than a budget allows.

    python examples/own_step.py RECIPE BUDGET

A step is declared once, just as the built-in ones are, and takes one line in the flow. To build it
into sft itself, see "A step" in CONTRIBUTING.md.
"""

import sys

from prefect import flow
from prefect.states import State

from sft import BadInput, tasks
from sft.tasks import Output, Request, Run


@tasks.step(needs=["tokenize"])
def budget(run: Run, tokens: Output, most: int) -> int:
    """The step's work. It runs as a Prefect task, and gets a line in the run record."""
    return round(tokens.figures["tokens"] * run.recipe.train.epochs)


@budget.checks
def within_budget(run: Run, planned: int, tokens: Output, most: int) -> None:
    """The step's check, which gets the work's result and then the work's own arguments."""
    run.note(figures={"planned_tokens": planned})
    if planned > most:
        raise BadInput(f"Training would take about {planned:,} tokens, and {most:,} are allowed.")


@flow
def thrifty(recipe: str, most: int) -> State:
    run = Run(Request(recipe=recipe))
    with run.recorded():
        inputs = tasks.download(run, tasks.pin(run))
        examples = tasks.balance(run, inputs)
        tokens = tasks.tokenize(run, inputs, tasks.template(run, inputs, examples))
        budget(run, tokens, most)  # The one new line.
        trained = tasks.train(run, inputs, tokens)
        validation = tasks.validate(run, inputs, examples, trained)
        if validation.falls_back:
            trained = tasks.train(run, inputs, tokens, validation)
            validation = tasks.validate(run, inputs, examples, trained)
        tasks.publish(run, inputs, examples, trained, validation)
    return run.state


if __name__ == "__main__":
    with tasks.server():
        state = thrifty(sys.argv[1], int(sys.argv[2]), return_state=True)
    sys.exit(0 if state.is_completed() else state.message)
