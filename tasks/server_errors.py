"""A Prefect server that does not answer must not cost a training."""

from contextlib import suppress

from httpx import HTTPError
from prefect.exceptions import PrefectException

ignoring_server_errors = suppress(HTTPError, PrefectException)
