"""Someone's own Prefect server, which may lack the admin routes, as Prefect Cloud may."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from prefect.settings import PREFECT_API_KEY, PREFECT_API_URL, temporary_settings

from deployments.connection import lasting_server
from sft_core.base.errors import Failure


class _Workspace(BaseHTTPRequestHandler):
    def do_POST(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers["Authorization"] == "Bearer right"
        is_missing = "/admin/" in self.path or "/csrf-token" in self.path
        self.send_response(404 if is_missing else 200 if is_known else 401)
        self.end_headers()
        self.wfile.write(b"[]")

    do_GET = do_POST


@pytest.fixture
def url():
    with HTTPServer(("127.0.0.1", 0), _Workspace) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/api/accounts/a/workspaces/w"
        server.shutdown()


def test_a_server_without_admin_routes_is_used_and_a_wrong_key_is_explained(home, url):
    def connect(key):
        with temporary_settings({PREFECT_API_URL: url, PREFECT_API_KEY: key}), lasting_server(home):
            pass

    connect("right")
    with pytest.raises(Failure, match=r"401.*PREFECT_API_KEY"):
        connect("wrong")
