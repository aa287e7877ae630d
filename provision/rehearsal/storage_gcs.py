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
from collections.abc import Mapping
from typing import Any

from trainrig.provision.rehearsal.policies import Caller, Need, Policies
from trainrig.provision.rehearsal.storage_pages import page_of
from trainrig.provision.rehearsal.vocabulary import BucketSettings
from trainrig.provision.rehearsal.wire import Reply, Request, json_reply

_ROUTE = re.compile(
    r"(?:/_gcs/(?P<key>\w+))?(?:/upload|/download)?/storage/v1/b/(?P<bucket>[^/]+)(?P<objects>/o(?:/(?P<name>.+))?)?",
    re.DOTALL,
)
_REWRITE = re.compile(r"(?P<source>.+?)/rewriteTo/b/[^/]+/o/(?P<target>.+)", re.DOTALL)
_DEFAULT_REGION = "us-central1"


def claims(request: Request) -> bool:
    return bool(_ROUTE.fullmatch(request.path))


class Gcs:
    def __init__(self, callers: Mapping[str, Caller], backend: Any) -> None:
        self._callers, self._backend = callers, backend
        self._written_at: dict[tuple[str, str], float] = {}
        self._uploads: dict[str, tuple[str, bytearray]] = {}

    def answer(self, request: Request, policies: Policies, buckets: Mapping[str, BucketSettings]) -> Reply:
        route = _ROUTE.fullmatch(request.path)
        assert route
        bucket, name = route["bucket"], route["name"]
        # A client that is pointed at an emulator sends no token, so a host has the key in its address.
        key = route["key"] or request.headers.get("authorization", "").removeprefix("Bearer ")
        if key not in self._callers:
            return _error(403, "forbidden", "The caller does not have storage.objects access to the bucket.")
        if bucket not in buckets:
            return _error(404, "notFound", "The specified bucket does not exist.")
        resource = "/".join(filter(None, [f"gs://{bucket}", name or _uploaded_name(request)]))
        needs = [Need(f"storage.{action}", resource) for action in self._actions(request, route)]
        if action := policies.missing(self._callers[key], needs):
            return _error(403, "forbidden", f"The caller does not have {action} access.")
        if not route["objects"]:
            return json_reply(_bucket_resource(bucket, buckets[bucket]))
        if copy := _REWRITE.fullmatch(name or ""):
            return self._rewrite(bucket, copy)
        if name is not None:
            return self._object(bucket, name, request)
        if request.method != "GET":
            return self._upload(bucket, request)
        if request.query.get("softDeleted", "").lower() != "true":
            return self._list(bucket, request.query)
        if not buckets[bucket].soft_delete_days:
            return _error(400, "invalid", "Soft delete policy is required to list soft-deleted versions")
        return json_reply({"kind": "storage#objects"})

    def _actions(self, request: Request, route: re.Match[str]) -> list[str]:
        """Replacing an object also takes the permission to delete it."""
        verb = {"GET": "get", "DELETE": "delete"}.get(request.method, "update")
        if copy := _REWRITE.fullmatch(route["name"] or ""):
            replaces = self._backend.get_object(route["bucket"], copy["target"])
            return ["objects.get", "objects.create", *(["objects.delete"] if replaces else [])]
        if not route["objects"] or route["name"]:
            return [f"{'objects' if route['objects'] else 'buckets'}.{verb}"]
        if request.method == "GET":
            return ["objects.list"]
        if "upload_id" in request.query:
            return []  # The start of the upload was checked.
        replaces = self._backend.get_object(route["bucket"], _uploaded_name(request))
        return ["objects.create", *(["objects.delete"] if replaces else [])]

    def _object(self, bucket: str, name: str, request: Request) -> Reply:
        stored, generation = self._backend.get_object(bucket, name), request.query.get("generation")
        if generation:
            versions = self._backend.buckets[bucket].keys.getlist(name) or []
            stored = next((v for v in versions if hasattr(v, "value") and _generation(v) == generation), None)
        if stored is None:
            return _error(404, "notFound", f"No such object: {bucket}/{name}")
        if request.method == "DELETE":
            is_version = generation and self._backend.buckets[bucket].is_versioned
            self._backend.delete_object(bucket, name, stored.version_id if is_version else None)
            return Reply(204)
        if request.query.get("alt") != "media":
            return json_reply(_resource(stored))
        if _is_compressed(stored):  # Its client decompresses it, which a range does not allow.
            return Reply(200, stored.value, {"Content-Encoding": "gzip"})
        if span := re.fullmatch(r"bytes=(\d+)-(\d*)", request.headers.get("range", "")):
            first, last = int(span[1]), min(int(span[2] or stored.size), stored.size - 1)
            if first > last:
                return _error(416, "requestedRangeNotSatisfiable", "The requested range cannot be satisfied.")
            part = {"Content-Range": f"bytes {first}-{last}/{stored.size}"}
            with stored.lock:  # Its `value` would read the whole object for each range.
                stored._value_buffer.seek(first)
                return Reply(206, stored._value_buffer.read(last + 1 - first), part)
        return Reply(200, stored.value, {"x-goog-hash": f"md5={_md5(stored.value)}"})

    def _rewrite(self, bucket: str, copy: re.Match[str]) -> Reply:
        if (source := self._backend.get_object(bucket, copy["source"])) is None:
            return _error(404, "notFound", f"No such object: {bucket}/{copy['source']}")
        if (reply := self._store(bucket, copy["target"], source.value)).status != 200:
            return reply
        sizes = dict.fromkeys(("totalBytesRewritten", "objectSize"), str(source.size))
        return json_reply({**sizes, "done": True, "resource": json.loads(reply.body)})

    def _list(self, bucket: str, query: dict[str, str]) -> Reply:
        stored, after = self._backend.buckets[bucket].keys, bytes.fromhex(query.get("pageToken", "")).decode()
        live = [name for name in stored if self._backend.get_object(bucket, name)]
        page = page_of(live, query.get("prefix", ""), query.get("delimiter"), after)
        parts = {
            "kind": "storage#objects",
            "items": [_resource(stored[name]) for name in page.objects],
            "prefixes": page.folders,
            "nextPageToken": page.last and page.last.encode().hex(),
        }
        return json_reply({name: value for name, value in parts.items() if value})

    def _upload(self, bucket: str, request: Request) -> Reply:
        if request.query["uploadType"] == "multipart":
            metadata, data = _parts(request)
            name = json.loads(metadata)["name"]
            if request.query.get("ifGenerationMatch") == "0" and self._backend.get_object(bucket, name):
                return _error(412, "conditionNotMet", "At least one of the pre-conditions did not hold.")
            return self._store(bucket, name, data)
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
        stored = self._backend.put_object(bucket, name, data)
        return json_reply({**_resource(stored), "md5Hash": _md5(data)})


def _uploaded_name(request: Request) -> str:
    """Returns the object's name if the request begins an upload."""
    if "uploadType" not in request.query or "upload_id" in request.query:
        return ""
    is_multipart = request.query["uploadType"] == "multipart"
    return str(json.loads(_parts(request)[0] if is_multipart else request.body)["name"])


def _parts(request: Request) -> list[bytes]:
    """The metadata and the content of an upload that is made in one request."""
    boundary = request.headers["content-type"].partition("boundary=")[2].strip('"').encode()
    parts = (b"\r\n" + request.body).split(b"\r\n--" + boundary)[1:3]
    return [part.partition(b"\r\n\r\n")[2] for part in parts]


def _bucket_resource(name: str, settings: BucketSettings) -> dict[str, object]:
    return {
        "kind": "storage#bucket",
        "name": name,
        "location": (settings.region or _DEFAULT_REGION).upper(),
        "softDeletePolicy": {"retentionDurationSeconds": str(settings.soft_delete_days * 86400)},
    }


def _resource(stored: Any) -> dict[str, str]:
    return {
        "kind": "storage#object",
        "name": stored.name,
        "size": str(stored.size),
        "generation": _generation(stored),
        "crc32c": _crc32c(stored),
        **({"contentEncoding": "gzip"} if _is_compressed(stored) else {}),
    }


def _is_compressed(stored: Any) -> bool:
    return bool(stored.metadata.get("content-encoding") == "gzip")


def _crc32c(stored: Any) -> str:
    """Keeps the checksum with the object, so that a listing does not read every object again."""
    import google_crc32c

    if not hasattr(stored, "crc32c"):
        stored.crc32c = base64.b64encode(google_crc32c.value(stored.value).to_bytes(4, "big")).decode()
    return str(stored.crc32c)


def _generation(stored: Any) -> str:
    return str(round(stored.last_modified.timestamp() * 1e6))


def _md5(data: bytes) -> str:
    return base64.b64encode(hashlib.md5(data).digest()).decode()


def _error(status: int, reason: str, message: str) -> Reply:
    errors = [{"domain": "global", "reason": reason, "message": message}]
    return json_reply({"error": {"code": status, "message": message, "errors": errors}}, status)
