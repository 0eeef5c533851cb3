"""The options that several commands share."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from sft_core.config.recipe import Request
    from sft_core.store import Home

Demo = Annotated[bool, typer.Option("--demo", help="Use the recipe's small size, for a CPU.")]
RepoId = Annotated[str | None, typer.Option(metavar="ID", help="The Hub repository to publish to.")]
OtherModel = Annotated[str | None, typer.Option(metavar="NAME", help="Use another base model.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Change a setting. VALUE is YAML."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON instead of text.")]
OfRun = Annotated[
    str | None, typer.Option("--run", metavar="RUN", help="Use this run's model instead.")
]
RunId = Annotated[str, typer.Argument(metavar="RUN", help="A run's id, or a prefix of it.")]
Tag = Annotated[
    str | None, typer.Option("--tag", metavar="TAG", help="Use the model with this tag instead.")
]
TrainedBy = Annotated[
    str | None,
    typer.Option(
        "--recipe",
        metavar="RECIPE",
        help="With a repository or folder from the first release: the recipe that trained it.",
    ),
]
Recipes = Annotated[
    list[str] | None, typer.Argument(metavar="[RECIPE...]", help="By default, all built-in ones.")
]


def default_home() -> "Home":
    from sft_core.store import Home  # Not at the top, where it would slow `--help` down.

    return Home.default()


def request_of(
    recipe: Annotated[
        str,
        typer.Argument(metavar="RECIPE", help="A built-in recipe, such as cot-verify, or a file."),
    ],
    demo: Demo = False,
    model: OtherModel = None,
    data: Annotated[
        list[str] | None, typer.Option(metavar="PATH_OR_ID", help="Use other data. Repeatable.")
    ] = None,
    repo_id: RepoId = None,
    assignments: Assignments = None,
) -> "Request":
    from sft_core.config.recipe import Request, parse_assignments

    return Request(
        recipe=recipe,
        demo=demo,
        model=model,
        data=data[0] if data and len(data) == 1 else data or None,
        repo_id=repo_id,
        overrides=parse_assignments(assignments or []),
    )


def takes_recipe(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command RECIPE and its options, in place of its first parameter, a `Request`."""
    shared = inspect.signature(request_of).parameters
    _, *own = inspect.signature(command).parameters.values()
    parameters = [*shared.values(), *(each.replace(kind=each.KEYWORD_ONLY) for each in own)]

    @wraps(command)
    def with_request(**options: Any) -> None:
        command(request_of(**{name: options.pop(name) for name in shared}), **options)

    with_request.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    with_request.__annotations__ = {each.name: each.annotation for each in parameters}
    return with_request
