"""Prefect's UI in Chromium, reached as through an SSH tunnel."""

import shutil
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress

import pytest
from playwright.sync_api import expect, sync_playwright

PHONE = {"width": 390, "height": 844}

_QUIET = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-3d-apis",  # Without a GPU, the graph on a run's page would take a whole core.
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]
_MILLISECONDS = 120_000

_BROKEN_WORDS = """cells => cells.flatMap(cell => {
    const broken = [], texts = document.createTreeWalker(cell, NodeFilter.SHOW_TEXT);
    while (texts.nextNode())
        for (const word of texts.currentNode.data.matchAll(/\\S+/g)) {
            const range = new Range();
            range.setStart(texts.currentNode, word.index);
            range.setEnd(texts.currentNode, word.index + word[0].length);
            if (range.getClientRects().length > 1) broken.push(word[0]);
        }
    return broken;
})"""
_SMALLEST_LABELS = """images => Promise.all(images.map(async image => {
    await image.decode();
    const svg = atob(image.src.split(",")[1]);
    const sizes = [...svg.matchAll(/font(?:-size)?: [^;"]*?([\\d.]+)px/g)].map(found => +found[1]);
    return sizes.sort((a, b) => a - b)[0] * image.width / svg.match(/viewBox="0 0 ([\\d.]+)/)[1];
}))"""


@contextmanager
def tunnel(port):
    """Another port that leads to this one, as `ssh -L` gives."""

    def pipe(source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                sink.sendall(data)
            sink.shutdown(socket.SHUT_WR)

    class Forward(socketserver.BaseRequestHandler):
        def handle(self):
            with socket.create_connection(("127.0.0.1", port)) as far:
                threading.Thread(target=pipe, args=[self.request, far], daemon=True).start()
                pipe(far, self.request)

    class Server(socketserver.ThreadingTCPServer):
        daemon_threads, request_queue_size = True, 64

    with Server(("127.0.0.1", 0), Forward) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1]
        server.shutdown()


@contextmanager
def browsing():
    """A browser's context."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=_MILLISECONDS)
    with sync_playwright() as playwright:
        context = playwright.chromium.launch(executable_path=chromium, args=_QUIET).new_context()
        context.set_default_timeout(_MILLISECONDS)
        yield context


@contextmanager
def logged_in(user):
    """A browser's context, and the address at which it has logged in."""
    with tunnel(user.port) as port, browsing() as context:
        with context.new_page() as page:
            page.goto(f"http://127.0.0.1:{port}/v2/settings")
            page.locator("input[type=password]").fill(user.exports["PREFECT_API_AUTH_STRING"])
            page.keyboard.press("Enter")
            page.locator("main").wait_for()
        yield context, f"http://127.0.0.1:{port}"


class Ui:
    def __init__(self, page, url, api):
        self.page, self.url, self._api = page, url, api
        self.decision = page.get_by_label("Decision")

    def open(self, path):
        self.page.goto(f"{self.url}/v2/{path}")

    def open_run(self, run_id):
        self.open(f"runs/flow-run/{run_id}")

    def open_form(self, name):
        deployment = self._api.get(f"/deployments/name/sft/{name}").json()["id"]
        self.open(f"deployments/deployment/{deployment}/run")

    def submit(self):
        """Returns the new run's id."""
        return self.press("Submit", "/create_flow_run").json()["id"]

    def choose(self, item, confirm=""):
        """Picks from the run's menu, and presses the dialog's button: by default, of that name."""
        self.page.get_by_role("button", name="Open menu").first.click()
        self.page.get_by_role("menuitem", name=item).click()
        if confirm is not None:
            self.press(confirm or item, ("/set_state", "/resume"))
            expect(self.page.locator("[role=dialog], [role=alertdialog]")).to_have_count(0)

    def press(self, button, routes):
        with self.page.expect_response(lambda each: each.url.endswith(routes)) as answer:
            self.page.get_by_role("button", name=button, exact=True).press("Enter")
        assert answer.value.ok, answer.value.text()
        return answer.value

    def broken_words(self, selector):
        """Those that start on one line and end on another."""
        return self.page.locator(selector).evaluate_all(_BROKEN_WORDS)

    def smallest_labels(self):
        """For each plot, the height on the screen of its smallest text, in pixels."""
        return self.page.locator("img[src^='data:image/svg']").evaluate_all(_SMALLEST_LABELS)
