import gzip
import hashlib
import io
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from tests.support.certificates import serving_tls
from tests.trainer.runs import idx_bytes
from trainer.data import download
from trainer.data.sources import load
from trainer.errors import TrainerError
from trainer.options import parse

X, Y = np.arange(96, dtype=np.uint8).reshape(6, 4, 4), np.arange(6, dtype=np.uint8)


class Mirror(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        body = self.server.files.get(self.path.removeprefix("/sets/"))
        fault = self.server.faults.pop(0) if self.server.faults else None
        if body is None or fault == "busy":
            return self.send_error(503 if body else 404)
        self.send_response(200)
        self.send_header("Content-Length", len(body))
        self.end_headers()
        return self.wfile.write(body[:10] if fault == "cut" else body)

    def log_message(self, *_):
        pass


@pytest.fixture
def mirror(monkeypatch, no_launcher):
    """Serves small data sets, whose checksums stand in for the published ones."""
    archive = io.BytesIO()
    np.savez(archive, x_train=X, y_train=Y, x_test=X, y_test=Y)
    packed = {
        name: gzip.compress(idx_bytes(X if "images" in name else Y)) for name in download.FASHION_MNIST.sha256
    }
    files = packed | {"mnist.npz": archive.getvalue()}
    for published in (download.MNIST, download.FASHION_MNIST):
        for name in published.sha256:
            monkeypatch.setitem(published.sha256, name, hashlib.sha256(files[name]).hexdigest())
    monkeypatch.setattr(download, "RETRY_PAUSES", (0, 0))
    with HTTPServer(("127.0.0.1", 0), Mirror) as server:
        server.files, server.faults, server.asked = files, [], []
        monkeypatch.setenv("TRAINRIG_DATA_URL", f"http://127.0.0.1:{server.server_port}/sets/")
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def read(name):
    return load(parse([f"--data={name}"]))


@pytest.mark.parametrize(("name", "files"), [("mnist", 1), ("fashion-mnist", 4)])
def test_a_data_set_is_downloaded_once(mirror, name, files):
    for _ in range(2):
        data = read(name)
        np.testing.assert_array_equal(data.train.x, X)
        np.testing.assert_array_equal(data.test.y, Y)
    assert len(mirror.asked) == files


def test_a_busy_server_and_a_cut_transfer_are_retried(mirror):
    mirror.faults += ["busy", "cut"]
    assert read("mnist").train.count == 6
    assert len(mirror.asked) == 3


def test_a_damaged_copy_in_the_cache_is_replaced(mirror):
    (download.fetch(download.MNIST) / "mnist.npz").write_bytes(b"damaged")
    assert read("mnist").train.count == 6


def test_a_file_with_another_checksum_is_never_kept(mirror, tmp_path):
    mirror.files["mnist.npz"] += b"\0"
    with pytest.raises(TrainerError, match="its SHA-256 is"):
        read("mnist")
    assert not [path for path in (tmp_path / "cache").rglob("*") if path.is_file()]


def test_a_missing_file_fails_at_once_and_names_the_ways_round(mirror):
    mirror.files.clear()
    with pytest.raises(TrainerError, match=r"(?s)404.*TRAINRIG_DATA_URL.*--data PATH"):
        read("mnist")
    assert len(mirror.asked) == 1


def test_a_python_without_certificates_downloads_with_certifis(tmp_path, monkeypatch):
    published = download.Published("set", {"file": hashlib.sha256(b"content").hexdigest()})
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(download, "RETRY_PAUSES", ())
    with serving_tls(tmp_path, b"content") as (url, certificate):
        monkeypatch.setenv("TRAINRIG_DATA_URL", url)
        with pytest.raises(TrainerError, match="CERTIFICATE_VERIFY_FAILED"):
            download.fetch(published)
        monkeypatch.setattr("certifi.where", lambda: certificate)
        assert (download.fetch(published) / "file").read_bytes() == b"content"
