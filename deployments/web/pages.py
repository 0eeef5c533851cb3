"""What we add to the UI: one script in Prefect's page, and a page that shows a report.

Like Prefect's own files these need no password, and hold no data. They ask the API for it, with
the password that the UI's login left in the browser.
"""

from pathlib import Path

from starlette.datastructures import Headers
from starlette.responses import FileResponse, HTMLResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

_STATIC = Path(__file__).with_name("static")
_FILES = {f"/sft/{file.name.removesuffix('.html')}": file for file in _STATIC.iterdir()}
_SCRIPT = '<script type="module" src="/sft/banner.js"></script>'
_NO_CACHE = {"Cache-Control": "no-cache"}


def with_pages(prefect: ASGIApp, index: Path) -> ASGIApp:
    """Add our pages to Prefect's app. `index` is the HTML that it serves for all of /v2."""

    def own_response(scope: Scope) -> Response | None:
        if file := _FILES.get(scope["path"]):
            return FileResponse(file, headers=_NO_CACHE)
        is_page = Headers(scope=scope).get("accept", "").startswith("text/html")
        if is_page and f"{scope['path']}/".startswith("/v2/") and index.exists():
            page = index.read_text(encoding="utf-8").replace("</head>", f"{_SCRIPT}</head>")
            return HTMLResponse(page, headers=_NO_CACHE)
        return None

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        response = own_response(scope) if scope.get("method") == "GET" else None
        await (response or prefect)(scope, receive, send)

    return app
