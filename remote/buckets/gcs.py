"""Google Cloud Storage."""

from __future__ import annotations

import io
import mimetypes
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import Any

from google.api_core.exceptions import (
    BadRequest,
    Forbidden,
    GoogleAPIError,
    NotFound,
    PreconditionFailed,
    Unauthorized,
)
from google.auth import compute_engine
from google.auth.exceptions import GoogleAuthError, TransportError
from google.cloud import storage as gcs
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from google.oauth2.credentials import Credentials
from requests import RequestException

from ..agent.protocol import Storage
from .bucket import (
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

_SECONDS_BETWEEN_WRITES = 1.0  # To one object. GCS refuses a faster rate with 429.
_USUAL_SOFT_DELETE_DAYS = 7


class GcsBucket(Bucket):
    def __init__(self, storage: Storage, on_host: bool, endpoint: Endpoint | None) -> None:
        self.url, self._endpoint = storage.url, endpoint
        self._needs_role = on_host and storage.is_own and "STORAGE_EMULATOR_HOST" not in os.environ
        _, self._name, self._prefix = split_url(storage.url)
        self._written_at: dict[str, float] = {}
        self._terms: Terms | None = None
        self._old_versions = OldVersions(self._generation_of, self._remove_generation)

    def objects(self, below: str = "") -> Iterator[tuple[str, ObjectInfo]]:
        top = join(self._prefix, below)
        with self._errors(listing=True):
            for blob in self._bucket.list_blobs(prefix=top):
                if (key := relative_key(self._prefix, top, blob.name)) is not None:
                    yield (
                        key,
                        ObjectInfo(blob.size, str(blob.generation), blob.crc32c, not blob.content_encoding),
                    )

    def keys(self) -> Iterator[str]:
        top = f"{self._prefix}/".lstrip("/")
        with self._errors(listing=True):
            yield from (blob.name[len(top) :] for blob in self._bucket.list_blobs(prefix=top))

    def folders(self, below: str = "") -> list[str]:
        top = f"{join(self._prefix, below)}/".lstrip("/")
        with self._errors(listing=True):
            pages = self._bucket.list_blobs(prefix=top, delimiter="/").pages
            return [prefix[len(top) : -1] for page in pages for prefix in page.prefixes]

    def upload(self, source: str | bytes, key: str, on_bytes: Callable[[int], object] = bool) -> None:
        raw = io.BytesIO(source) if isinstance(source, bytes) else io.FileIO(source)
        with self._writing(key) as blob, _CountedSource(raw, on_bytes) as file:
            size, kind = file.seek(0, os.SEEK_END), mimetypes.guess_type(key)[0]
            blob.upload_from_file(file, rewind=True, size=size, content_type=kind)

    def download(self, key: str, path: str, on_bytes: Callable[[int], object] = bool) -> None:
        with self._errors(), _CountedFile(io.FileIO(path, "w"), on_bytes) as file:
            self._blob(key).download_to_file(file)

    def read(self, key: str) -> bytes | None:
        with self._errors():
            try:
                return bytes(self._blob(key).download_as_bytes())
            except NotFound:
                return None

    def read_range(
        self,
        key: str,
        start: int,
        end: int,
        on_bytes: Callable[[int], object] = bool,
        version: str | None = None,
    ) -> bytes:
        with self._errors(), _CountedFile(data := io.BytesIO(), on_bytes) as file:
            blob = self._bucket.blob(join(self._prefix, key), generation=version and int(version))
            try:
                blob.download_to_file(file, start=start, end=end - 1, checksum=None)
            except NotFound:
                raise ObjectReplaced(self.url, key) from None
            file.flush()
            return data.getvalue()

    def write(self, key: str, data: bytes) -> None:
        with self._writing(key) as blob:
            blob.upload_from_string(data)

    def create(self, key: str, data: bytes) -> bool:
        with self._errors():
            try:
                self._blob(key).upload_from_string(data, if_generation_match=0)
            except PreconditionFailed:
                return False
        return True

    def copy(self, source: str, key: str) -> None:
        with self._writing(key) as blob:
            token = blob.rewrite(self._blob(source))[0]
            while token:
                token = blob.rewrite(self._blob(source), token)[0]

    def delete(self, key: str) -> None:
        with self._writing(key) as blob:
            self._bucket.delete_blobs([blob], on_error=lambda _: None)

    def abort_uploads(self, below: str = "") -> None:
        """An unfinished upload to GCS is not billed, and expires by itself."""

    def terms(self) -> Terms:
        if self._terms is None:
            with suppress(BucketError), self._errors():
                self._terms = self._find_terms()
        region, kept_days = self._terms or Terms()
        return Terms(region, max(kept_days, self._old_versions.kept_days))

    def _find_terms(self) -> Terms:
        with suppress(Forbidden):
            described = self._bucket.client.get_bucket(self._name, retry=None)
            seconds = described.soft_delete_policy.retention_duration_seconds or 0
            return Terms(described.location.lower(), seconds / 86400)
        # Whoever may list objects can still tell whether soft delete is on: without it, this listing fails.
        try:
            list(self._bucket.list_blobs(prefix=self._prefix, soft_deleted=True, max_results=1, retry=None))
        except BadRequest:
            return Terms()
        return Terms(None, _USUAL_SOFT_DELETE_DAYS)

    def _generation_of(self, key: str) -> str | None:
        with self._errors():
            blob = self._bucket.get_blob(join(self._prefix, key))
        return str(blob.generation) if blob else None

    def _remove_generation(self, key: str, generation: str) -> None:
        with self._errors():
            try:
                self._bucket.delete_blob(join(self._prefix, key), generation=int(generation))
            except NotFound:
                raise Unversioned from None

    @cached_property
    def _bucket(self) -> Any:
        if not self._endpoint:
            role = compute_engine.Credentials() if self._needs_role else None
            return gcs.Client(project=None, credentials=role).bucket(self._name)
        url, key = self._endpoint
        client = gcs.Client(project=None, credentials=Credentials(key), client_options={"api_endpoint": url})
        client._http.trust_env = False  # A proxy cannot reach a stand-in on loopback.
        return client.bucket(self._name)

    def _blob(self, key: str) -> Any:
        return self._bucket.blob(join(self._prefix, key))

    @contextmanager
    def _writing(self, key: str) -> Iterator[Any]:
        if key in self._written_at:
            time.sleep(max(0, self._written_at[key] + _SECONDS_BETWEEN_WRITES - time.monotonic()))
        with self._old_versions.displacing(key), self._errors():
            yield self._blob(key)
        self._written_at[key] = time.monotonic()

    @contextmanager
    def _errors(self, listing: bool = False) -> Iterator[None]:
        try:
            yield
        except TransportError as error:
            raise BucketError(f"{self.url}: the login cannot be renewed: {error}") from None
        except (Forbidden, Unauthorized, GoogleAuthError) as error:
            raise AccessDenied(f"{self.url}: {error}") from None
        except (GoogleAPIError, RequestException, DataCorruption, InvalidResponse) as error:
            if listing and isinstance(error, NotFound):
                raise BucketMissing(f"{self.url}: there is no bucket named {self._name}.") from None
            raise BucketError(f"{self.url}: {error}") from None


class _CountedSource(io.BufferedReader):
    def __init__(self, raw: Any, on_bytes: Callable[[int], object]) -> None:
        super().__init__(raw)
        self._on_bytes = on_bytes

    def read(self, size: int | None = -1, /) -> bytes:
        self._on_bytes(len(data := super().read(size)))
        return data


class _CountedFile(io.BufferedWriter):
    def __init__(self, raw: Any, on_bytes: Callable[[int], object]) -> None:
        super().__init__(raw)
        self._on_bytes = on_bytes

    def write(self, data: Any, /) -> int:
        self._on_bytes(count := super().write(data))
        return count
