"""Ignores errors from the Prefect server, so that an outage there does not fail a training run."""

from contextlib import suppress

from httpx import HTTPError
from prefect.exceptions import PrefectException

ignoring_server_errors = suppress(HTTPError, PrefectException)
