"""The pipeline with one more step, which refuses to train on more tokens than a budget allows.

python examples/own_step.py RECIPE BUDGET
"""

import sys

from prefect import flow
from prefect.states import State

from sft import BadInput, tasks
from sft.tasks import Output, Request, Run


@tasks.step()
def budget(run: Run, tokens: Output, most: int) -> None:
    """Like ours, it is a Prefect task, and has its line in the run record."""
    planned = round(tokens.figures["tokens"] * run.recipe.train.epochs)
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
        budget(run, tokens, most)
        trained = tasks.train(run, inputs, tokens)
        validation = tasks.validate(run, inputs, examples, trained)
        tasks.publish(run, inputs, examples, trained, validation)
    return run.state


if __name__ == "__main__":
    with tasks.server():
        state = thrifty(sys.argv[1], int(sys.argv[2]), return_state=True)
    sys.exit(0 if state.is_completed() else state.message)
