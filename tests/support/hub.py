"""Enough of the Hugging Face Hub, on loopback, for the real client to read from and commit to."""

import base64
import hashlib
import json
import re
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

TOKEN = "hf_OnlyTheLocalHubKnowsThisToken"

_REPO = r"(?P<repo>[^/]+/[^/]+)"


@dataclass
class Repo:
    private: bool = False
    commits: list[dict[str, bytes]] = field(default_factory=lambda: [{}])
    """Like the Hub's, a new repository has one commit."""
    tags: dict[str, int] = field(default_factory=dict)

    @property
    def files(self):
        return self.commits[-1]

    def sha(self, index=-1):
        return hashlib.sha1(
            repr((index % len(self.commits), self.commits[index])).encode()
        ).hexdigest()

    def find(self, revision):
        known = {self.sha(index): index for index in range(len(self.commits))} | {"main": -1}
        return (known | self.tags).get(revision or "main")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos: dict[tuple[str, str], Repo] = {}
        self.blobs = {}
        self.faults: dict[str, list] = {}
        """A route's name → its next statuses. "lost" does the work and drops the answer,
        "dropped" only hangs up, and an `Event` holds the request until it is set."""
        threading.Thread(target=self.serve_forever, daemon=True).start()

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN, "HF_HUB_DISABLE_XET": "1"}

    def put(self, kind, name, files):
        repo = self.repos.setdefault((kind, name), Repo())
        repo.commits.append(repo.files | files)
        return repo

    def download(self, name, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in self.model(name).files.items():
            (folder / file).write_bytes(content)
        return folder

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # A client that a test has killed.
            super().handle_error(request, address)

    def model(self, name):
        return self.repos["models", name]


class _Handler(BaseHTTPRequestHandler):
    server: Hub
    ROUTES = (
        ("create", r"/api/repos/create"),
        ("whoami", r"/api/whoami-v2"),
        ("accept", r"/api/validate-yaml"),
        ("tag", rf"/api/(?P<kind>\w+)/{_REPO}/tag/(?P<revision>[^/]+)"),
        ("accept", rf"/api/(?P<kind>\w+)/{_REPO}/auth-check/write"),
        ("preupload", rf"/api/(?P<kind>\w+)/{_REPO}/preupload/.*"),
        ("commit", rf"/api/(?P<kind>\w+)/{_REPO}/commit/.*"),
        ("tree", rf"/api/(?P<kind>\w+)/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<path>.*)"),
        ("paths", rf"/api/(?P<kind>\w+)/{_REPO}/paths-info/(?P<revision>[^/]+)"),
        ("info", rf"/api/(?P<kind>\w+)/{_REPO}(/revision/(?P<revision>.+))?"),
        ("batch", rf"/{_REPO}\.git/info/lfs/objects/batch"),
        ("blob", r"/blobs/(?P<path>\w+)"),
        ("resolve", rf"/((?P<kind>datasets)/)?{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
    )

    def do_GET(self):
        self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        path = unquote(urlsplit(self.path).path)
        routes = ((name, re.fullmatch(pattern, path)) for name, pattern in self.ROUTES)
        name, match = next(((name, match) for name, match in routes if match), (None, None))
        if not match:
            return self.send(404, {"error": f"no route {path}"})
        fault = (self.server.faults.get(name) or [None]).pop(0)
        if isinstance(fault, int):
            return self.send(fault, {"error": "a fault made by the test"})
        if fault == "dropped":
            return None
        if isinstance(fault, threading.Event):
            fault.wait()
        parts = match.groupdict()
        if "repo" in parts:
            self.repo = self.server.repos.get((parts.get("kind") or "models", parts["repo"]))
            if self.repo is None:
                return self.send(404, {}, {"X-Error-Code": "RepoNotFound"})
            if (index := self.repo.find(parts.get("revision"))) is None:
                return self.send(404, {}, {"X-Error-Code": "RevisionNotFound"})
            self.sha, self.files = self.repo.sha(index), self.repo.commits[index]
        answer = getattr(self, name)(parts)
        return None if fault == "lost" else self.send(*answer)

    do_HEAD = do_POST = do_PUT = do_DELETE = do_GET

    def send(self, status, content, headers=None):
        content = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in ({"Content-Length": len(content)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else content)

    def log_message(self, *_):
        pass

    def accept(self, _):
        return 200, {}

    def whoami(self, _):
        return 200, {"name": "owner", "auth": {"accessToken": {"role": "write"}}}

    def tag(self, parts):
        if self.command == "DELETE":
            del self.repo.tags[parts["revision"]]
            return 200, {}
        if (name := json.loads(self.body)["tag"]) in self.repo.tags:
            return 409, {"error": "the tag exists"}
        self.repo.tags[name] = self.repo.find(parts["revision"])
        return 200, {}

    def create(self, _):
        request = json.loads(self.body)
        name = f"{request['organization']}/{request['name']}"
        status = 409 if ("models", name) in self.server.repos else 200
        private = request.get("private", request.get("visibility") == "private")
        self.server.repos.setdefault(("models", name), Repo(private))
        return status, {"url": f"{self.server.url}/{name}"}

    def info(self, parts):
        siblings = [{"rfilename": name} for name in self.files]
        return 200, {"id": parts["repo"], "sha": self.sha, "siblings": siblings}

    def entries(self):
        folders = {name[: slash.start()] for name in self.files for slash in re.finditer("/", name)}
        return [{"type": "directory", "path": name, "oid": "0"} for name in sorted(folders)] + [
            {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
            for name, data in self.files.items()
        ]

    def tree(self, parts):
        prefix = parts["path"] and parts["path"] + "/"
        deep = "recursive=true" in self.path.lower()
        inside = [entry for entry in self.entries() if entry["path"].startswith(prefix)]
        if prefix and not inside:
            return 404, {}, {"X-Error-Code": "EntryNotFound"}
        return 200, [entry for entry in inside if deep or "/" not in entry["path"][len(prefix) :]]

    def paths(self, _):
        is_json = self.body.startswith(b"{")
        wanted = (json.loads(self.body) if is_json else parse_qs(self.body.decode()))["paths"]
        return 200, [entry for entry in self.entries() if entry["path"] in wanted]

    def resolve(self, parts):
        if (data := self.files.get(parts["path"])) is None:
            return 404, {}, {"X-Error-Code": "EntryNotFound", "X-Repo-Commit": self.sha}
        return 200, data, {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": self.sha}

    def preupload(self, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(".safetensors") else "regular" for path in paths]
        files = zip(paths, modes, strict=True)
        return 200, {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in files]
        }

    def batch(self, _):
        objects = [
            each | {"actions": {"upload": {"href": f"{self.server.url}/blobs/{each['oid']}"}}}
            for each in json.loads(self.body)["objects"]
        ]
        return 200, {"transfer": "basic", "objects": objects}

    def blob(self, parts):
        self.server.blobs[parts["path"]] = self.body
        return 200, {}

    def commit(self, parts):
        files = dict(self.files)
        for line in map(json.loads, self.body.splitlines()):
            value = line["value"]
            if line["key"] == "header" and value.get("parentCommit", self.sha) != self.sha:
                return 412, {"error": "the branch has moved"}
            if line["key"] == "file":
                files[value["path"]] = base64.b64decode(value["content"])
            elif line["key"] == "lfsFile":
                files[value["path"]] = self.server.blobs[value["oid"]]
            elif line["key"] == "deletedFile":
                del files[value["path"]]
        self.repo.commits.append(files)
        sha = self.repo.sha()
        return 200, {
            "commitOid": sha,
            "commitUrl": f"{self.server.url}/{parts['repo']}/commit/{sha}",
        }
