"""Fetching the public data sets into a cache, checked against the SHA-256 sums that Keras publishes."""

import hashlib
import http.client
import os
import ssl
import time
import urllib.error
import urllib.request
from dataclasses import dataclass
from pathlib import Path

import certifi

from ..console import say
from ..errors import TrainerError
from ..files import replacing

DEFAULT_ADDRESS = "https://storage.googleapis.com/tensorflow/tf-keras-datasets"
RETRY_PAUSES = (0.5, 2.0)


@dataclass(frozen=True)
class Published:
    name: str
    sha256: dict[str, str]


MNIST = Published("mnist", {"mnist.npz": "731c5ac602752760c8e48fbffcf8c3b850d9dc2a2aedcf2cc48468fc17b673d1"})
FASHION_MNIST = Published(
    "fashion-mnist",
    {
        "train-labels-idx1-ubyte.gz": "a04f17134ac03560a47e3764e11b92fc97de4d1bfaf8ba1a3aa29af54cc90845",
        "train-images-idx3-ubyte.gz": "3aede38d61863908ad78613f6a32ed271626dd12800ba2636569512369268a84",
        "t10k-labels-idx1-ubyte.gz": "67da17c76eaffca5446c3361aaab5c3cd6d1c2608764d35dfb1850b086bf8dd5",
        "t10k-images-idx3-ubyte.gz": "346e55b948d973a97e58d2351dde16a484bd415d4595297633bb08f03db6a073",
    },
)


def fetch(published: Published) -> Path:
    """The folder that holds the verified files."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "trainrig" / "data" / published.name
    address = (os.environ.get("TRAINRIG_DATA_URL") or DEFAULT_ADDRESS).rstrip("/")
    folder.mkdir(parents=True, exist_ok=True)
    for name, checksum in published.sha256.items():
        path = folder / name
        if not (path.exists() and _sha256(path.read_bytes()) == checksum):
            _download(f"{address}/{name}", path, checksum)
    return folder


def _download(url: str, path: Path, checksum: str) -> None:
    say(f"Downloading {url}")
    context = ssl.create_default_context()
    context.load_verify_locations(certifi.where())  # python.org's Python on a Mac has no certificates.
    for pause in (*RETRY_PAUSES, None):
        try:
            with urllib.request.urlopen(url, timeout=30, context=context) as response:
                content = response.read()
        except (OSError, ValueError, http.client.HTTPException) as error:
            problem = str(error)
            if isinstance(error, urllib.error.HTTPError) and error.code < 500:
                break
        else:
            if (found := _sha256(content)) == checksum:
                with replacing(path, shared=True) as file:  # ranks on one host download at the same time
                    file.write(content)
                return
            problem = f"its SHA-256 is {found}, not {checksum}"
        if pause:
            time.sleep(pause)
    raise TrainerError(
        f"Could not download {url}: {problem}.\n"
        "Set TRAINRIG_DATA_URL to a mirror, pass your own copy with --data PATH, "
        "or try the bundled --data mnist-sample."
    )


def _sha256(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
