"""A webhook on loopback that keeps what it is sent."""

import json

from tests.support.faults import FaultyServer, Handler

SECRET = "T0000-B0000-OnlyTheWebhookKnowsThis"


class Webhook(FaultyServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url = f"{self.origin}/services/{SECRET}"
        self.environment = {"SFT_WEBHOOK_URL": self.url}
        self.messages = []

    def outcomes(self, run_id):
        return [each["run"]["outcome"] for each in self.messages if each["run"]["id"] == run_id]


class _Handler(Handler):
    ROUTES = (("post", f"/services/{SECRET}"), ("home", "/"), ("mistyped", "/services/.*"))

    def post(self, _):
        self.server.messages.append(json.loads(self.body))
        return 200, b"ok"

    def mistyped(self, _):
        """As Slack does."""
        return 302, b"", {"Location": f"{self.server.origin}/"}

    def home(self, _):
        return 200, b"<html>Slack API</html>"
