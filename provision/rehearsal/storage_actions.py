"""The permission that a request to S3, or to OSS through its S3 interface, takes."""

from __future__ import annotations

from trainrig.inventories.permissions import resource_name
from trainrig.provision.rehearsal.policies import Need
from trainrig.provision.rehearsal.wire import Request

_LISTINGS = {
    "s3": {"": "ListBucket", "uploads": "ListBucketMultipartUploads", "versions": "ListBucketVersions"},
    "oss": {"": "ListObjects", "uploads": "ListMultipartUploads", "versions": "ListObjectVersions"},
}
_LISTING_OPTIONS = {
    *("prefix", "delimiter", "encoding-type", "list-type", "max-keys", "max-uploads"),
    *("marker", "key-marker", "upload-id-marker", "version-id-marker", "continuation-token"),
}
_OBJECT_ACTIONS = {
    ("GET", ""): "GetObject",
    ("HEAD", ""): "GetObject",
    ("GET", "versionId"): "GetObjectVersion",
    ("HEAD", "versionId"): "GetObjectVersion",
    ("PUT", ""): "PutObject",
    ("POST", "uploads"): "PutObject",
    ("PUT", "partNumber uploadId"): "PutObject",
    ("POST", "uploadId"): "PutObject",
    ("DELETE", ""): "DeleteObject",
    ("DELETE", "versionId"): "DeleteObjectVersion",
    ("DELETE", "uploadId"): "AbortMultipartUpload",
}


def need_of(scheme: str, bucket: str, key: str, request: Request) -> Need:
    """A request that is not listed here gets a name that no policy allows."""
    options = " ".join(sorted(set(request.query) - _LISTING_OPTIONS))
    if key:
        action = _OBJECT_ACTIONS.get((request.method, options))
    else:
        action = _LISTINGS[scheme].get(options) if request.method in ("GET", "HEAD") else None
    resource = resource_name(f"{scheme}://{bucket}/{key}" if key else f"{scheme}://{bucket}")
    return Need(f"{scheme}:{action or f'{request.method} {options}'.strip()}", resource)
