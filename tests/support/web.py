"""A plain web server on loopback: it has no ranges, and checks a signed query letter by letter."""

from tests.support.faults import FaultyServer, Handler

SIGNATURE = "OnlyTheWebKnowsThis"
QUERY = f"X-Amz-Credential=key%2F2026%2Fs3&X-Amz-Signature={SIGNATURE}%3D"


class Web(FaultyServer):
    def __init__(self):
        super().__init__(_Handler)
        self.files, self.logins = {}, []

    def signed(self, name):
        return f"{self.origin}/signed/{name}?{QUERY}"


class _Handler(Handler):
    ROUTES = (("index", "/public/?"), ("file", r"/(?P<folder>public|signed)/(?P<name>.+)"))

    def index(self, _):
        links = "".join(f'<a href="{name}">{name}</a>' for name in self.server.files)
        return 200, links.encode(), {"Content-Type": "text/html"}

    def file(self, parts):
        self.server.logins.append(self.headers.get("Authorization"))
        if parts["folder"] == "signed" and self.path.partition("?")[2] != QUERY:
            return 403, b"<Error><Code>SignatureDoesNotMatch</Code></Error>"
        content = self.server.files.get(parts["name"])
        return (404, b"") if content is None else (200, content, {"Content-Type": "text/plain"})
