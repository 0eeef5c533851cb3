"""Which environment variable has a server's key. A key goes only to the server that it is for."""

from urllib.parse import urlsplit

from sft_core.base.errors import BadInput, listing
from sft_core.base.redaction import ENDPOINT_KEY_VARIABLE, JUDGE_KEY_VARIABLE, key_in
from sft_core.config.settings import Recipe
from sft_core.config.settings.data import SampleSettings


def generators_variable(sample: SampleSettings) -> str:
    return sample.key_env or ENDPOINT_KEY_VARIABLE


def judges_variable(sample: SampleSettings) -> str:
    """The generators' key is the judge's too only if they are on one server."""
    judge = sample.judge
    assert judge
    is_shared = sample.endpoint and _origin(sample.endpoint) == _origin(judge.endpoint)
    if is_shared and not key_in(JUDGE_KEY_VARIABLE):
        return judge.key_env or generators_variable(sample)
    return judge.key_env or JUDGE_KEY_VARIABLE


def check_keys(recipe: Recipe) -> None:
    """Refuse to send a key to several servers that do not name its variable."""
    samples = recipe.data.generating
    judges = {f"{key}.judge": own.judge for key, own in samples.items() if own.grader == "judge"}
    generators = {**samples, "validation.reasoning": recipe.validation.reasoning}
    for variable, servers in ((ENDPOINT_KEY_VARIABLE, generators), (JUDGE_KEY_VARIABLE, judges)):
        origins = {
            section: _origin(own.endpoint)
            for section, own in servers.items()
            if own and own.endpoint and not own.key_env
        }
        if len(set(origins.values())) > 1 and key_in(variable):
            raise BadInput(
                f"Nothing says which server {variable} is for, of {listing(origins)}. Give the "
                "others a key_env, which names the variable with their own key, or an unset one."
            )


def _origin(endpoint: str) -> tuple[str, str]:
    return urlsplit(endpoint)[:2]
