"""A package index on loopback that answers like PyPI, over a link of a given rate and round trip."""

from __future__ import annotations

import hashlib
import json
import threading
import time
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

from trainrig.images.requirements import canonical
from trainrig.provision.web import opener_for

_BLOCK = 1 << 18
_JSON = "application/vnd.pypi.simple.v1+json"


class PackageIndex(ThreadingHTTPServer):
    """All connections share the rate, and none queues more than a block, so short requests stay quick."""

    request_queue_size = 256

    def __init__(self, folder: Path, bytes_a_second: float, round_trip: float) -> None:
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.round_trip, self._rate = folder, round_trip, bytes_a_second
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.sent: list[Path] = []
        """The wheels that have been asked for."""
        self.digests = {wheel: _sha256(wheel) for wheel in folder.glob("*.whl")}
        self._free_at, self._lock = 0.0, threading.Lock()
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def await_link(self, size: int) -> None:
        with self._lock:
            begins = max(time.monotonic(), self._free_at)
            self._free_at = begins + size / self._rate
        time.sleep(max(0, begins - time.monotonic()))

    def time_download(self, wheels: set[Path]) -> float:
        """Returns the seconds that it takes to fetch them all at once, and to keep nothing."""

        def fetch(wheel: Path) -> None:
            with opener_for(self.url).open(f"{self.url}/files/{wheel.name}") as reply:
                while reply.read(_BLOCK):
                    pass

        began = time.monotonic()
        with ThreadPoolExecutor(len(wheels)) as pool:
            list(pool.map(fetch, wheels))
        return time.monotonic() - began


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: PackageIndex

    def do_GET(self) -> None:
        time.sleep(self.server.round_trip)
        kind, _, name = self.path.strip("/").partition("/")
        wheel = self.server.folder / name.removesuffix(".metadata")
        if kind == "simple":
            self._list(name)
        elif wheel not in self.server.digests:
            self.send_error(404)
        elif name.endswith(".metadata"):
            with zipfile.ZipFile(wheel) as archive:
                names = (each for each in archive.namelist() if each.endswith(".dist-info/METADATA"))
                self._reply(archive.read(min(names, key=len)), "text/plain")
        else:
            with suppress(ConnectionError):
                self._send_wheel(wheel)

    def _list(self, project: str) -> None:
        digests = self.server.digests
        wheels = [wheel for wheel in digests if canonical(wheel.name.partition("-")[0]) == project]
        if _JSON not in self.headers.get("Accept", ""):
            links = (f'<a href="/files/{w.name}#sha256={digests[w]}">{w.name}</a>' for w in wheels)
            self._reply("\n".join(links).encode(), "text/html")
            return
        files = [
            {
                "filename": wheel.name,
                "url": f"/files/{wheel.name}",
                "hashes": {"sha256": digests[wheel]},
                "size": wheel.stat().st_size,
                "core-metadata": True,
            }
            for wheel in wheels
        ]
        self._reply(json.dumps({"meta": {"api-version": "1.1"}, "files": files}).encode(), _JSON)

    def _send_wheel(self, wheel: Path) -> None:
        self.server.sent.append(wheel)
        self._begin(size := wheel.stat().st_size, "application/octet-stream")
        with wheel.open("rb") as file:
            for start in range(0, size, _BLOCK):
                self.server.await_link(count := min(_BLOCK, size - start))
                self.connection.sendfile(file, start, count)

    def _reply(self, body: bytes, kind: str) -> None:
        self._begin(len(body), kind)
        self.wfile.write(body)

    def _begin(self, size: int, kind: str) -> None:
        self.send_response(200)
        self.send_header("Content-Type", kind)
        self.send_header("Content-Length", str(size))
        self.send_header("Cache-Control", f"max-age={600 if self.path.startswith('/simple') else 365000000}")
        self.end_headers()

    def log_message(self, *_: object) -> None:
        pass


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
