"""Amazon S3."""

from __future__ import annotations

import io
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import boto3
import botocore.session
from boto3.exceptions import Boto3Error
from boto3.s3.transfer import ProgressCallbackInvoker, S3Transfer, TransferConfig, create_transfer_manager
from botocore.config import Config
from botocore.credentials import InstanceMetadataFetcher, InstanceMetadataProvider
from botocore.exceptions import (
    BotoCoreError,
    ClientError,
    ConnectionClosedError,
    HTTPClientError,
    IncompleteReadError,
    NoCredentialsError,
    ReadTimeoutError,
)
from botocore.exceptions import ConnectionError as NoConnection

from ..agent.protocol import Storage
from .bucket import (
    PARALLEL_TRANSFERS,
    AccessDenied,
    Bucket,
    BucketError,
    BucketMissing,
    Endpoint,
    ObjectInfo,
    ObjectReplaced,
    Terms,
    join,
    relative_key,
    split_url,
)
from .versions import OldVersions, Unversioned

CONFIG = Config(connect_timeout=10, read_timeout=60, max_pool_connections=64, retries={"mode": "standard"})
METADATA_TRIES = 3
_SMALL_BODY, _READ_BYTES, _BODY_TRIES = 1 << 20, 1 << 18, 5
_PART_TRIES = 18
"""Their pauses add up to two minutes, which is how long Google's client tries."""
_STALE_LOGIN = (
    "ExpiredToken",
    "InvalidToken",
    "InvalidAccessKeyId",
    "SecurityTokenExpired",
    "InvalidSecurityToken",
)


class S3Bucket(Bucket):
    _LISTING = "list_objects_v2"
    _LOGIN_VARIABLES = "AWS_"

    def __init__(self, storage: Storage, on_host: bool, endpoint: Endpoint | None) -> None:
        self.url = storage.url
        _, self._name, self._prefix = split_url(storage.url)
        self._storage, self._on_host, self._endpoint = storage, on_host, endpoint
        self._connected: Any = None
        self._transfers: Any = None
        self._connecting = threading.Lock()
        self._region: str | None = None
        self._old_versions = OldVersions(self._version_of, self._remove_version)

    def objects(self, below: str = "") -> Iterator[tuple[str, ObjectInfo]]:
        top = join(self._prefix, below)
        for item in self._list(self._LISTING, "Contents", Prefix=top):
            if (key := relative_key(self._prefix, top, item["Key"])) is not None:
                yield key, ObjectInfo(item["Size"], item["ETag"])

    def keys(self) -> Iterator[str]:
        top = f"{self._prefix}/".lstrip("/")
        return (item["Key"][len(top) :] for item in self._list(self._LISTING, "Contents", Prefix=top))

    def folders(self, below: str = "") -> list[str]:
        top = f"{join(self._prefix, below)}/".lstrip("/")
        found = self._list(self._LISTING, "CommonPrefixes", Prefix=top, Delimiter="/")
        return [item["Prefix"][len(top) : -1] for item in found]

    def upload(self, source: str | bytes, key: str, on_bytes: Callable[[int], object] = bool) -> None:
        file = io.BytesIO(source) if isinstance(source, bytes) else source
        watchers = [ProgressCallbackInvoker(on_bytes)]
        with self._old_versions.displacing(key), self._client():
            self._transfers.upload(file, self._name, join(self._prefix, key), subscribers=watchers).result()

    def download(self, key: str, path: str, on_bytes: Callable[[int], object] = bool) -> None:
        with self._client():
            transfer = S3Transfer(manager=self._transfers)
            transfer.download_file(self._name, join(self._prefix, key), path, callback=on_bytes)

    def read(self, key: str) -> bytes | None:
        with self._client() as client:
            try:
                return bytes(client.get_object(Bucket=self._name, Key=join(self._prefix, key))["Body"].read())
            except client.exceptions.NoSuchKey:
                return None

    def read_range(
        self,
        key: str,
        start: int,
        end: int,
        on_bytes: Callable[[int], object] = bool,
        version: str | None = None,
    ) -> bytes:
        """botocore repeats a request that fails, but not one whose body breaks off."""
        data, breaks = io.BytesIO(), 0
        wanted = {"Bucket": self._name, "Key": join(self._prefix, key)} | (
            {"IfMatch": version} if version else {}
        )
        with self._client() as client:
            while True:
                try:
                    body = client.get_object(**wanted, Range=f"bytes={start + data.tell()}-{end - 1}")["Body"]
                except ClientError as error:
                    if error.response["Error"].get("Code") == "PreconditionFailed":
                        raise ObjectReplaced(self.url, key) from None
                    raise
                try:
                    for block in body.iter_chunks(_READ_BYTES):
                        on_bytes(data.write(block))
                    return data.getvalue()
                except (HTTPClientError, IncompleteReadError):
                    if (breaks := breaks + 1) == _BODY_TRIES:
                        raise

    def write(self, key: str, data: bytes) -> None:
        with self._old_versions.displacing(key), self._client() as client:
            client.put_object(Bucket=self._name, Key=join(self._prefix, key), Body=data)

    def create(self, key: str, data: bytes) -> bool:
        with self._client() as client:
            try:
                reply = self._put_if_absent(client, Bucket=self._name, Key=join(self._prefix, key), Body=data)
            except ClientError as error:
                if error.response["Error"].get("Code") not in ("PreconditionFailed", "FileAlreadyExists"):
                    raise
                return False
        if "VersionId" not in reply:
            self._old_versions.note_unversioned()
        return True

    def _put_if_absent(self, client: Any, **request: object) -> Any:
        return client.put_object(**request, IfNoneMatch="*")

    def copy(self, source: str, key: str) -> None:
        with self._old_versions.displacing(key), self._client() as client:
            original = {"Bucket": self._name, "Key": join(self._prefix, source)}
            client.copy(original, self._name, join(self._prefix, key))

    def delete(self, key: str) -> None:
        with self._old_versions.displacing(key), self._client() as client:
            client.delete_object(Bucket=self._name, Key=join(self._prefix, key))

    def abort_uploads(self, below: str = "") -> None:
        top = f"{join(self._prefix, below)}/".lstrip("/")
        for upload in list(self._list("list_multipart_uploads", "Uploads", Prefix=top)):
            with self._client() as client:
                client.abort_multipart_upload(
                    Bucket=self._name, Key=upload["Key"], UploadId=upload["UploadId"]
                )

    def terms(self) -> Terms:
        if self._region is None:
            with suppress(BucketError), self._client() as client:
                self._region = self._find_region(client)
        return Terms(self._region or None, self._old_versions.kept_days)

    def _find_region(self, client: Any) -> str:
        """S3 names it even in a refusal. Another service behind the same interface may not."""
        try:
            reply = client.head_bucket(Bucket=self._name)
        except ClientError as error:
            if (reply := error.response)["ResponseMetadata"]["HTTPStatusCode"] != 403:
                raise
        return str(reply["ResponseMetadata"]["HTTPHeaders"].get("x-amz-bucket-region", ""))

    def _version_of(self, key: str) -> str | None:
        with self._client() as client:
            try:
                version = client.head_object(Bucket=self._name, Key=join(self._prefix, key)).get("VersionId")
            except ClientError as error:
                if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                    raise
                return None
        if version is None:
            raise Unversioned
        # While versioning is suspended, the new object takes this id too.
        return None if version == "null" else str(version)

    def _remove_version(self, key: str, version: str) -> None:
        with self._client() as client:
            client.delete_object(Bucket=self._name, Key=join(self._prefix, key), VersionId=version)

    def _connect(self) -> Any:
        """botocore follows S3's redirect if the bucket is in another region."""
        region = self._storage.region
        if self._on_host:
            core = _role_session() if self._storage.is_own else botocore.session.Session()
            core.set_config_variable("metadata_service_num_attempts", METADATA_TRIES)
            core.set_config_variable("metadata_service_timeout", 2)
            url = None
            if self._storage.is_own and (stand_in := os.environ.get("TRAINRIG_S3_STAND_IN")):
                url, role_key = stand_in.split()
                core.set_credentials(role_key, role_key)
            return boto3.Session(botocore_session=core).client("s3", region, endpoint_url=url, config=CONFIG)
        from trainrig.inventories import logins

        url, key = self._endpoint or (None, None)
        session = logins.new_aws_session(key=key) if key else logins.aws_session(self._storage.profile)
        with logins.BOTO_LOCK:
            return session.client("s3", region, endpoint_url=url, config=CONFIG)

    def _list(self, operation: str, part: str, **arguments: str) -> Iterator[Any]:
        with self._client() as client:
            pages = {"PageSize": 1000}  # OSS's default is 100.
            for page in client.get_paginator(operation).paginate(
                Bucket=self._name, PaginationConfig=pages, **arguments
            ):
                yield from page.get(part, [])

    @contextmanager
    def _client(self) -> Iterator[Any]:
        try:
            with self._connecting:
                if self._connected is None:
                    self._connected = self._connect()
                    self._connected.meta.events.register("before-send.s3", _expect_nothing_if_small)
                    for operation in ("UploadPart", "CompleteMultipartUpload"):
                        self._connected.meta.events.register(f"needs-retry.s3.{operation}", _outlast_outage)
                    self._transfers = _transfer_manager(self._connected)
                client = self._connected
            yield client
        except (ClientError, BotoCoreError, Boto3Error, RuntimeError) as error:
            # botocore raises RuntimeError when a renewal gives credentials that are still expired.
            if isinstance(error, RuntimeError) and "expired" not in str(error):
                raise
            self._start_afresh(error)
            raise self._translate(error) from None

    def _start_afresh(self, error: BaseException) -> None:
        """A client that was made without credentials, or for the wrong region, would never recover."""
        with self._connecting:
            self._connected = None
        if isinstance(error, ClientError):
            is_stale = error.response["Error"].get("Code") in _STALE_LOGIN
        else:
            is_stale = not isinstance(error, NoConnection | HTTPClientError | Boto3Error)
        if is_stale and not self._on_host:
            from trainrig.inventories.logins import forget_logins

            forget_logins(self._LOGIN_VARIABLES)

    def _translate(self, error: BaseException) -> BucketError:
        if not isinstance(error, ClientError):
            return (AccessDenied if isinstance(error, NoCredentialsError) else BucketError)(
                f"{self.url}: {error}"
            )
        if error.response["Error"].get("Code") == "NoSuchBucket":
            return BucketMissing(f"{self.url}: there is no bucket named {self._name}.")
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        return (AccessDenied if status == 403 else BucketError)(f"{self.url}: {error} (HTTP {status})")


def _role_session() -> Any:
    """Takes no profile, keys or endpoint from the environment, where they are for the job's buckets."""
    core = botocore.session.Session(session_vars={"profile": (None, None, None, None)})
    core.set_config_variable("ignore_configured_endpoint_urls", True)
    fetcher = InstanceMetadataFetcher(timeout=2, num_attempts=METADATA_TRIES)
    core.get_component("credential_provider").providers[:] = [InstanceMetadataProvider(fetcher)]
    return core


def _transfer_manager(client: Any) -> Any:
    """All files share its threads, which bounds the connections and spares each file their start."""
    config = TransferConfig(max_concurrency=PARALLEL_TRANSFERS)
    config.max_submission_concurrency = PARALLEL_TRANSFERS  # These threads ask for each download's size.
    return create_transfer_manager(client, config)


def _outlast_outage(
    attempts: int, response: Any, caught_exception: Exception | None, **_: object
) -> float | None:
    """Returns the pause before a part is sent again. Giving up would drop the parts that have arrived."""
    is_cut_off = isinstance(caught_exception, NoConnection | ConnectionClosedError | ReadTimeoutError)
    is_passing = is_cut_off or (response and response[0].status_code >= 500)
    return min(2.0**attempts / 10, 10) if is_passing and attempts < _PART_TRIES else None


def _expect_nothing_if_small(request: Any, **_: object) -> None:
    """Waiting for "continue" costs a round trip. With no body, botocore can even lose the answer after it."""
    length = request.headers.get("X-Amz-Decoded-Content-Length") or request.headers.get("Content-Length")
    if length and int(length) < _SMALL_BODY:
        request.headers.pop("Expect", None)
