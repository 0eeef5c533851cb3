"""python -m deployments.web HOME PORT: `prefect server start`, with our routes added."""

import sys
from pathlib import Path

import uvicorn
from prefect.server.api.server import create_app
from prefect.settings import get_current_settings

from deployments.web.pages import with_pages
from deployments.web.runs import run_routes
from sft_core.store import Home


def main(home: Home, port: int) -> None:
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
