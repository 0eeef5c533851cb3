"""python -m deployments.web HOME PORT: `prefect server start`, with our routes added."""

import sys
from pathlib import Path
from typing import Any

import uvicorn
from prefect.server.api.server import create_app
from prefect.server.database import provide_database_interface
from prefect.server.database.configurations import AioSqliteConfiguration
from prefect.server.database.dependencies import set_database_config
from prefect.settings import get_current_settings

from deployments.web.pages import with_pages
from deployments.web.runs import run_routes
from sft_core.store import Home


class _ImmediateTransactions(AioSqliteConfiguration):
    """SQLite, where each transaction takes the write lock as it begins, and so waits its turn.

    Prefect's own read first and take it later. SQLite cannot wait then, as what was read may be
    out of date, so it fails at once if anyone else has written. That is a 503, which the UI shows
    as "Unknown error". Prefect's plain reads use no transaction, and still wait for nothing.
    """

    def begin_transaction(self, session: Any, with_for_update: bool = False) -> Any:
        return super().begin_transaction(session, with_for_update=True)


def main(home: Home, port: int) -> None:
    if isinstance(database := provide_database_interface().database_config, AioSqliteConfiguration):
        set_database_config(_ImmediateTransactions(database.connection_url))
    prefect, settings = create_app(final=True), get_current_settings().server
    # Inside Prefect's API, and so behind its password.
    prefect.api_app.include_router(run_routes(home))  # type: ignore[attr-defined]
    uvicorn.run(
        with_pages(prefect, Path(settings.ui.static_directory or "", "v2/index.html")),
        host="127.0.0.1",
        port=port,
        log_level=settings.logging_level.lower(),
        timeout_keep_alive=settings.api.keepalive_timeout,
    )


if __name__ == "__main__":
    main(Home(Path(sys.argv[1])), int(sys.argv[2]))
