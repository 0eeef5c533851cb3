"""A real S3 server, SeaweedFS, on loopback, behind a relay that can hold or refuse a request."""

import json
import shutil
import socket
import threading
from contextlib import ExitStack, suppress

import pytest
from s3fs import S3FileSystem

from sft_core.host.processes import free_port, guarded
from tests.support.commands import wait_for

needs_s3 = pytest.mark.skipif(not shutil.which("weed"), reason="needs SeaweedFS")

KEY, SECRET = "the-key", "a-secret-that-no-message-may-show"
_USERS = {KEY: ["Admin", "Read", "Write", "List"], "reader": ["Read", "List"]}


class S3(ExitStack):
    """It has the bucket `bucket`. `files` reaches it directly, and `environment` by the relay."""

    def __init__(self, folder):
        super().__init__()
        self.hold, self.is_holding = None, threading.Event()
        """A request that has the bytes `hold` gets through only in part."""
        self.answer = None
        """If set, every request gets this status."""
        users = [
            {"name": key, "credentials": [{"accessKey": key, "secretKey": SECRET}], "actions": may}
            for key, may in _USERS.items()
        ]
        (folder / "users.json").write_text(json.dumps({"identities": users}))
        parts = ("master", "volume", "filer", "s3")
        ports = {f"{part}.port{kind}": free_port() for part in parts for kind in ("", ".grpc")}
        command = ["weed", "server", "-s3", f"-dir={folder}", f"-s3.config={folder}/users.json"]
        command += ["-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
        command += ["-s3.port.iceberg=0", "-master.volumeSizeLimitMB=1024", "-volume.max=30"]
        command += ["-volume.minFreeSpace=0", *(f"-{name}={it}" for name, it in ports.items())]
        self.enter_context(guarded(command, {}, folder / "log"))
        self._port = ports["s3.port"]
        self.files = S3FileSystem(
            key=KEY,
            secret=SECRET,
            endpoint_url=f"http://127.0.0.1:{self._port}",
            use_listings_cache=False,
        )
        relay = self.enter_context(socket.create_server(("127.0.0.1", 0)))
        threading.Thread(target=self._accept, args=[relay], daemon=True).start()
        self.environment = {
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "AWS_ENDPOINT_URL": f"http://127.0.0.1:{relay.getsockname()[1]}",
            "AWS_EC2_METADATA_DISABLED": "true",
            "HF_ASSETS_CACHE": str(folder / "cache"),
        }
        wait_for(self._is_listening, 90)
        self.files.mkdir("bucket")

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self._port)) == 0

    def _accept(self, relay):
        with suppress(OSError):
            while client := relay.accept()[0]:
                server = socket.create_connection(("127.0.0.1", self._port))
                for ends in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    def _pass_on(self, source, target, is_request):
        is_held = False
        with source, suppress(OSError):
            while packet := source.recv(1 << 16):
                if is_request and self.answer:
                    source.sendall(b"HTTP/1.1 %d No\r\nContent-Length: 0\r\n\r\n" % self.answer)
                    break
                if is_request and self.hold and self.hold in packet:
                    target.sendall(packet[:-1])
                    is_held = True
                    self.is_holding.set()
                if not is_held:
                    target.sendall(packet)
        with suppress(OSError):
            target.shutdown(socket.SHUT_RDWR)
