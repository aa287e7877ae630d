"""Buckets: moto's S3, whose objects can also be reached as OSS and as GCS.

They are kept on disk while no stand-in runs, as a bucket outlives machines.
"""

from __future__ import annotations

import json
import re
import secrets
import shutil
import threading
import urllib.request
from pathlib import Path
from typing import Any

from trainrig.provision.rehearsal import storage_gcs, storage_oss
from trainrig.provision.rehearsal.moto_apps import ask_moto
from trainrig.provision.rehearsal.wire import Reply, Request

REGION = "us-east-1"
_ACCOUNT = "123456789012"
_UNKNOWN_KEY = Reply(403, b"<Error><Code>InvalidAccessKeyId</Code><Message>Unknown key.</Message></Error>")


def claims(request: Request) -> bool:
    is_s3 = re.search("^AWS |/s3/", request.headers.get("authorization", ""))
    return bool(is_s3) or storage_oss.claims(request) or storage_gcs.claims(request)


class Storage:
    def __init__(self, folder: Path, key: str = "") -> None:
        self._folder, self._key = folder, key or secrets.token_hex(16)
        self._lock = threading.Lock()
        self._backend: Any = None
        self._gcs: storage_gcs.Gcs | None = None
        self._oss_regions: dict[str, str] = {}

    def answer(self, request: Request) -> Reply:
        with self._lock:
            backend = self._open()
            if storage_oss.claims(request):
                regions = dict.fromkeys(backend.buckets, storage_oss.DEFAULT_REGION) | self._oss_regions
                return storage_oss.answer(request, self._key, regions, backend, _ask_s3)
            if storage_gcs.claims(request):
                self._gcs = self._gcs or storage_gcs.Gcs(self._key, backend)
                return self._gcs.answer(request)
            # S3's signatures are not checked.
            named = re.search(
                r"(?:Credential=|AWS )(\w+)", request.headers.get("authorization", ""), re.ASCII
            )
            return _ask_s3(request) if named and secrets.compare_digest(named[1], self._key) else _UNKNOWN_KEY

    def create_bucket(self, bucket: str, oss_region: str | None = None) -> None:
        with self._lock:
            if bucket not in self._open().buckets:
                self._backend.create_bucket(bucket, REGION)
            if oss_region:
                self._oss_regions[bucket] = oss_region

    def empty(self) -> None:
        with self._lock:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._gcs, self._oss_regions = None, {}
            for name, bucket in list(self._backend.buckets.items()) if self._backend else ():
                bucket.keys.clear()
                bucket.multiparts.clear()
                self._backend.delete_bucket(name)

    def save(self) -> None:
        with self._lock:
            if self._backend is None:
                return
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder.mkdir()
            # Files are numbered, since a key can be anything.
            index: dict[str, dict[str, str]] = {}
            for number, (name, bucket) in enumerate(self._backend.buckets.items()):
                index[name] = {key: f"{number}-{place}" for place, key in enumerate(bucket.keys)}
                for key, file in index[name].items():
                    (self._folder / file).write_bytes(bucket.keys[key].value)
            (self._folder / "index.json").write_text(json.dumps(index))

    def _open(self) -> Any:
        if self._backend is None:
            from moto.s3.models import s3_backends

            self._backend = s3_backends[_ACCOUNT]["aws"]
            index = self._folder / "index.json"
            for bucket, files in json.loads(index.read_text()).items() if index.exists() else ():
                self._backend.create_bucket(bucket, REGION)
                for key, file in files.items():
                    self._backend.put_object(bucket, key, (self._folder / file).read_bytes())
        return self._backend


def _ask_s3(request: Request) -> Reply:
    headers = {**request.headers, "x-moto-account-id": _ACCOUNT}
    return ask_moto("s3", request.method, request.target, headers, request.body)


def environment(url: str, key: str) -> dict[str, str]:
    """What points a host's bucket clients at the stand-in. The key opens nothing else."""
    direct = ",".join(filter(None, [urllib.request.getproxies_environment().get("no"), "127.0.0.1"]))
    return {
        "no_proxy": direct,
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_ACCESS_KEY_ID": key,
        "AWS_SECRET_ACCESS_KEY": key,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_EC2_METADATA_DISABLED": "true",
        "STORAGE_EMULATOR_HOST": f"{url}/_gcs/{key}",
        "TRAINRIG_OSS_STAND_IN": url,
    }
