"""Enough of the Hugging Face Hub, on loopback, for the real client to read from and commit to.

Weights travel by Xet, or by LFS where that is turned off. Both sign the URLs of their storage.
"""

import base64
import hashlib
import json
import re
import time
from dataclasses import dataclass, field
from types import SimpleNamespace
from urllib.parse import parse_qs

from tests.support import xet
from tests.support.faults import FaultyServer, Handler

TOKEN = "hf_OnlyTheLocalHubKnowsThisToken"
SIGNATURE = "OnlyTheStorageKnowsThisSignature"
LICENSES = ("apache-2.0", "mit", "other")
IMPATIENT_XET = {
    "HF_XET_CLIENT_READ_TIMEOUT": "2s",
    "HF_XET_CLIENT_RETRY_MAX_ATTEMPTS": "1",
    "HF_XET_CLIENT_RETRY_BASE_DELAY": "10ms",
}

_REPO = r"(?P<repo>[^/]+/[^/]+)"
_LARGE = (".safetensors", ".parquet")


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


class Hub(FaultyServer):
    def __init__(self):
        super().__init__(_Handler)
        self.url = self.origin
        self.repos: dict[tuple[str, str], Repo] = {}
        self.blobs, self.xorbs = {}, {}
        self.token = {"role": "write"}
        self.slept = []

    @property
    def environment(self):
        by_xet = {"HF_HUB_DISABLE_XET": "0", "HF_XET_XORB_COMPRESSION_POLICY": "none"}
        return {"HF_ENDPOINT": self.url, "HF_TOKEN": TOKEN} | by_xet

    def serve_this_process(self, monkeypatch, cache):
        """The libraries read their environment once, on import. Their own pauses are cut out."""
        import datasets.config
        from huggingface_hub import HfFileSystem, constants, file_download, hf_api
        from huggingface_hub.utils import _http, _xet

        for name, value in (self.environment | IMPATIENT_XET).items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("HF_XET_CACHE", str(cache / "xet"))
        file = "{repo_id}/resolve/{revision}/{filename}"
        dataset_file = "datasets/{repo_id}/resolve/{revision}/{path}"
        for owner, name, value in (
            (constants, "ENDPOINT", self.url),
            (constants, "HUGGINGFACE_CO_URL_TEMPLATE", f"{self.url}/{file}"),
            (constants, "HF_HUB_CACHE", str(cache / "hub")),
            (constants, "HF_HUB_DISABLE_XET", False),
            (hf_api.api, "endpoint", self.url),
            (_xet, "_GLOBAL_XET_HOLDER", _xet.XetSessionHolder()),
            (_http, "time", SimpleNamespace(sleep=self.slept.append)),
            (file_download, "time", SimpleNamespace(sleep=self.slept.append)),
            (datasets.config, "HF_ENDPOINT", self.url),
            (datasets.config, "HUB_DATASETS_URL", f"{self.url}/{dataset_file}"),
            (datasets.config, "S3_DATASETS_BUCKET_PREFIX", f"{self.url}/counter"),
            (datasets.config, "HF_DATASETS_CACHE", cache / "datasets"),
            (datasets.config, "DOWNLOADED_DATASETS_PATH", cache / "downloads"),
        ):
            monkeypatch.setattr(owner, name, value)
        HfFileSystem.clear_instance_cache()

    def put(self, kind, name, files):
        repo = self.repos.setdefault((kind, name), Repo())
        repo.commits.append(repo.files | files)
        self.blobs |= {_sha256(content): content for content in files.values()}
        return repo

    def download(self, name, folder):
        folder.mkdir(parents=True, exist_ok=True)
        for file, content in self.model(name).files.items():
            (folder / file).write_bytes(content)
        return folder

    def model(self, name):
        return self.repos["models", name]


def _sha256(content):
    return hashlib.sha256(content).hexdigest()


class _Handler(Handler):
    server: Hub
    ROUTES = (
        ("create", r"/api/repos/create"),
        ("whoami", r"/api/whoami-v2"),
        ("validate", r"/api/validate-yaml"),
        ("tag", rf"/api/(?P<kind>\w+)/{_REPO}/tag/(?P<revision>[^/]+)"),
        ("access", rf"/api/(?P<kind>\w+)/{_REPO}/auth-check/write"),
        ("preupload", rf"/api/(?P<kind>\w+)/{_REPO}/preupload/.*"),
        ("commit", rf"/api/(?P<kind>\w+)/{_REPO}/commit/.*"),
        ("tree", rf"/api/(?P<kind>\w+)/{_REPO}/tree/(?P<revision>[^/]+)/?(?P<path>.*)"),
        ("paths", rf"/api/(?P<kind>\w+)/{_REPO}/paths-info/(?P<revision>[^/]+)"),
        ("read_token", rf"/api/(?P<kind>\w+)/{_REPO}/xet-read-token/.*"),
        ("write_token", rf"/api/(?P<kind>\w+)/{_REPO}/xet-write-token/.*"),
        ("info", rf"/api/(?P<kind>\w+)/{_REPO}(/revision/(?P<revision>.+))?"),
        ("batch", rf"/{_REPO}\.git/info/lfs/objects/batch"),
        ("blob", r"/blobs/(?P<hash>\w+)"),
        ("reconstruction", r"/v1/reconstructions/(?P<hash>\w+)"),
        ("get_xorb", r"/xorbs/(?P<hash>\w+)"),
        ("put_xorb", r"/v1/xorbs/default/(?P<hash>\w+)"),
        ("shard", r"(/v1)?/shards"),
        ("counter", r"/counter/.*"),
        ("resolve", rf"/((?P<kind>datasets)/)?{_REPO}/resolve/(?P<revision>[^/]+)/(?P<path>.+)"),
    )

    def answer(self, route, parts):
        if "repo" in parts:
            self.repo = self.server.repos.get((parts.get("kind") or "models", parts["repo"]))
            if self.repo is None:
                return 404, {}, {"X-Error-Code": "RepoNotFound"}
            if (index := self.repo.find(parts.get("revision"))) is None:
                return 404, {}, {"X-Error-Code": "RevisionNotFound"}
            self.sha, self.files = self.repo.sha(index), self.repo.commits[index]
        return super().answer(route, parts)

    def rate_headers(self, seconds_left):
        return {
            "RateLimit": f'"api";r=0;t={seconds_left}',
            "RateLimit-Policy": '"fixed window";"api";q=1000;w=300',
        }

    def signed(self, path):
        return f"{self.server.url}/{path}?Expires=1&Signature={SIGNATURE}"

    def access(self, _):
        return 200, {}

    counter = access

    def validate(self, _):
        named = re.search(r"^license: (.*)", json.loads(self.body)["content"], re.MULTILINE)
        if named and named[1] not in LICENSES:
            return 400, {"errors": [{"message": f'"license" must be one of {LICENSES}'}]}
        return 200, {"errors": [], "warnings": []}

    def whoami(self, _):
        return 200, {"name": "owner", "auth": {"accessToken": self.server.token}}

    def read_token(self, _):
        url, expiry = self.server.url, int(time.time()) + 3600
        headers = {"Cas-Url": url, "Access-Token": "xet", "Token-Expiration": expiry}
        content = {"casUrl": url, "accessToken": "xet", "exp": expiry}
        return 200, content, {f"X-Xet-{name}": value for name, value in headers.items()}

    write_token = read_token

    def reconstruction(self, parts):
        name = parts["hash"]
        return 200, xet.reconstruction(name, self.server.blobs[name], self.signed(f"xorbs/{name}"))

    def get_xorb(self, parts):
        return 206, xet.as_xorb(self.server.blobs[parts["hash"]])[0]

    def put_xorb(self, parts):
        self.server.xorbs[parts["hash"]] = xet.chunks_of(self.body)
        return 200, {"was_inserted": True}

    def shard(self, _):
        self.server.blobs |= xet.files_in(self.body, self.server.xorbs)
        return 200, {"result": 1}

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
        about = {"id": parts["repo"], "sha": self.sha, "private": self.repo.private}
        return 200, about | {"siblings": siblings}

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
        headers = {"ETag": f'"{hashlib.sha1(data).hexdigest()}"', "X-Repo-Commit": self.sha}
        if not parts["path"].endswith(_LARGE):
            return 200, data, headers
        repo = f"{self.server.url}/api/{parts['kind'] or 'models'}/{parts['repo']}"
        large = {
            "Location": self.signed(f"blobs/{_sha256(data)}"),
            "X-Linked-ETag": f'"{_sha256(data)}"',
            "X-Linked-Size": len(data),
            "X-Xet-Hash": _sha256(data),
            "Link": f'<{repo}/xet-read-token/{self.sha}>; rel="xet-auth"',
        }
        return 302, b"", headers | large

    def preupload(self, _):
        paths = [file["path"] for file in json.loads(self.body)["files"]]
        modes = ["lfs" if path.endswith(_LARGE) else "regular" for path in paths]
        files = zip(paths, modes, strict=True)
        return 200, {
            "files": [{"path": p, "uploadMode": m, "shouldIgnore": False} for p, m in files]
        }

    def batch(self, _):
        objects = [
            each | {"actions": {"upload": {"href": self.signed(f"blobs/{each['oid']}")}}}
            for each in json.loads(self.body)["objects"]
        ]
        return 200, {"transfer": "basic", "objects": objects}

    def blob(self, parts):
        if self.command != "PUT":
            return 200, self.server.blobs[parts["hash"]]
        self.server.blobs[parts["hash"]] = self.body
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
