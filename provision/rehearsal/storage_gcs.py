"""The part of GCS's JSON API that transfers use, on the objects of the stand-in's S3.

The published emulators for Python have neither paging, nor logins, nor the limit on writes to one object.
"""

from __future__ import annotations

import base64
import hashlib
import json
import re
import secrets
import time
from typing import Any

from trainrig.provision.rehearsal.storage_pages import page_of
from trainrig.provision.rehearsal.wire import Reply, Request, json_reply

_ROUTE = re.compile(
    r"(?:/_gcs/(?P<key>\w+))?(?:/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<name>.+))?)?",
    re.DOTALL,
)


def claims(request: Request) -> bool:
    return bool(_ROUTE.fullmatch(request.path))


class Gcs:
    def __init__(self, key: str, backend: Any) -> None:
        self._key, self._backend = key, backend
        self._written_at: dict[tuple[str, str], float] = {}
        self._uploads: dict[str, tuple[str, bytearray]] = {}

    def answer(self, request: Request) -> Reply:
        route = _ROUTE.fullmatch(request.path)
        assert route
        bucket, name = route["bucket"], route["name"]
        # A client that is pointed at an emulator sends no token, so a host has the key in its address.
        if self._key not in (route["key"], request.headers.get("authorization", "").removeprefix("Bearer ")):
            return _error(403, "forbidden", "The caller does not have storage.objects access to the bucket.")
        if bucket not in self._backend.buckets:
            return _error(404, "notFound", "The specified bucket does not exist.")
        if not route["objects"]:
            return _error(403, "forbidden", "The caller does not have storage.buckets.get access.")
        if name is None:
            return (
                self._list(bucket, request.query)
                if request.method == "GET"
                else self._upload(bucket, request)
            )
        if (stored := self._backend.get_object(bucket, name)) is None:
            return _error(404, "notFound", f"No such object: {bucket}/{name}")
        if request.method == "DELETE":
            self._backend.delete_object(bucket, name)
            return Reply(204)
        if request.query.get("alt") != "media":
            return json_reply(_resource(stored))
        return Reply(200, stored.value, {"x-goog-hash": f"md5={_md5(stored.value)}"})

    def _list(self, bucket: str, query: dict[str, str]) -> Reply:
        stored, after = self._backend.buckets[bucket].keys, bytes.fromhex(query.get("pageToken", "")).decode()
        page = page_of(stored, query.get("prefix", ""), query.get("delimiter"), after)
        parts = {
            "kind": "storage#objects",
            "items": [_resource(stored[name]) for name in page.objects],
            "prefixes": page.folders,
            "nextPageToken": page.last and page.last.encode().hex(),
        }
        return json_reply({name: value for name, value in parts.items() if value})

    def _upload(self, bucket: str, request: Request) -> Reply:
        if request.query["uploadType"] == "multipart":
            boundary = request.headers["content-type"].partition("boundary=")[2].strip('"').encode()
            parts = (b"\r\n" + request.body).split(b"\r\n--" + boundary)[1:3]
            metadata, data = (part.partition(b"\r\n\r\n")[2] for part in parts)
            return self._store(bucket, json.loads(metadata)["name"], data)
        if "upload_id" not in request.query:
            self._uploads[upload := secrets.token_hex(8)] = json.loads(request.body)["name"], bytearray()
            location = f"http://{request.headers['host']}{request.target}&upload_id={upload}"
            return Reply(200, headers={"Location": location})
        name, received = self._uploads[request.query["upload_id"]]
        span, _, total = request.headers["content-range"].removeprefix("bytes ").partition("/")
        if span != "*":
            received[int(span.partition("-")[0]) :] = request.body
        if total != str(len(received)):
            return Reply(308, headers={"Range": f"bytes=0-{len(received) - 1}"})
        if (reply := self._store(bucket, name, bytes(received))).status == 200:
            del self._uploads[request.query["upload_id"]]
        return reply

    def _store(self, bucket: str, name: str, data: bytes) -> Reply:
        replaces = self._backend.get_object(bucket, name) is not None
        if replaces and time.monotonic() < self._written_at.get((bucket, name), 0) + 1:
            return _error(429, "rateLimitExceeded", f"The object {bucket}/{name} exceeded the rate limit.")
        self._written_at[bucket, name] = time.monotonic()
        import google_crc32c

        crc = base64.b64encode(google_crc32c.value(data).to_bytes(4, "big")).decode()
        stored = self._backend.put_object(bucket, name, data)
        return json_reply({**_resource(stored), "crc32c": crc, "md5Hash": _md5(data)})


def _resource(stored: Any) -> dict[str, str]:
    generation = round(stored.last_modified.timestamp() * 1e6)
    return {
        "kind": "storage#object",
        "name": stored.name,
        "size": str(stored.size),
        "generation": str(generation),
    }


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _error(status: int, reason: str, message: str) -> Reply:
    errors = [{"domain": "global", "reason": reason, "message": message}]
    return json_reply({"error": {"code": status, "message": message, "errors": errors}}, status)
