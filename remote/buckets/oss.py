"""Alibaba's OSS, through its S3 interface."""

from __future__ import annotations

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from datetime import datetime, timedelta, timezone
from functools import partial
from typing import Any

import boto3
import botocore.session
from botocore.config import Config
from botocore.credentials import CredentialProvider, DeferredRefreshableCredentials
from botocore.exceptions import ClientError

from ..agent.metadata import read_metadata
from .bucket import AccessDenied, BucketError, BucketUnusable
from .s3 import CONFIG, METADATA_TRIES, S3Bucket

Keys = dict[str, str | None]

_METADATA = "http://100.100.100.200"
_ROLE_PATH = "/latest/meta-data/ram/security-credentials/"
_ANY_REGION = "ap-southeast-1"
_S3_INTERFACE_OFF = ("0002-00000031", "0002-00000032")


class OssBucket(S3Bucket):
    # OSS signs the second version's continuation token, and botocore does not. The first has none.
    _LISTING = "list_objects"
    _LOGIN_VARIABLES = "ALIBABA_CLOUD_"

    def _connect(self) -> Any:
        """A bucket answers only in its own region. Any other refuses, and names the right one."""
        region = self._storage.region or os.environ.get("ALIBABA_CLOUD_REGION_ID") or _ANY_REGION
        client = self._client_in(region)
        try:
            client.list_objects(Bucket=self._name, Prefix=self._prefix, MaxKeys=1)
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] >= 500:
                raise
            endpoint = error.response["Error"].get("Endpoint") or ""
            if named := re.search(r"oss-([a-z0-9-]+?)(-internal)?\.", endpoint):
                region, client = named[1], self._client_in(named[1])
        self._region = region
        return client

    def _put_if_absent(self, client: Any, **request: object) -> Any:
        """OSS refuses S3's condition. It ignores its own in a bucket with versioning, so this looks first."""
        try:
            client.head_object(Bucket=request["Bucket"], Key=request["Key"])
        except ClientError as error:
            if error.response["ResponseMetadata"]["HTTPStatusCode"] != 404:
                raise
            return client.put_object(**request, IfNoneMatch="*")
        raise ClientError({"Error": {"Code": "FileAlreadyExists"}}, "PutObject")

    def _find_region(self, client: Any) -> str:
        """Connecting has found it."""
        return self._region or ""

    def _client_in(self, region: str) -> Any:
        # The internal endpoint is free of charge, but can be reached only from its own region.
        network = "-internal" if self._on_host and region == self._storage.region else ""
        url, style, proxies = f"https://s3.oss-{region}{network}.aliyuncs.com", "virtual", None
        if stand_in := self._endpoint.url if self._endpoint else os.environ.get("TRAINRIG_OSS_STAND_IN"):
            # As a proxy, the stand-in sees the bucket and the region in the host name, as OSS does.
            url, proxies = f"http://s3.oss-{region}{network}.aliyuncs.invalid", {"http": stand_in}
        elif override := os.environ.get("TRAINRIG_OSS_ENDPOINT") or (
            not self._storage.is_own and os.environ.get("AWS_ENDPOINT_URL")
        ):
            url, style = override, "auto"
        # OSS takes the older signature and no chunked checksums.
        config = Config(
            signature_version="s3",
            s3={"addressing_style": style},
            request_checksum_calculation="when_required",
            response_checksum_validation="when_required",
            proxies=proxies,
        )
        # The user's AWS profile has no say here, and need not exist.
        core = botocore.session.Session(session_vars={"profile": (None, None, None, None)})
        core.get_component("credential_provider").providers[:] = [_Credentials(self._keys)]
        core.register("before-call.s3.PutObject", _forbid_overwrite)
        return boto3.Session(botocore_session=core).client(
            "s3", region, endpoint_url=url, config=CONFIG.merge(config)
        )

    def _keys(self) -> Keys:
        if self._endpoint:
            return _as_keys(self._endpoint.key, self._endpoint.key)
        if not self._on_host:
            return _user_keys(self._storage.profile)
        return _role_keys() if self._storage.is_own else _host_keys()

    def _translate(self, error: BaseException) -> BucketError:
        details = error.response["Error"] if isinstance(error, ClientError) else {}
        if details.get("EC") in _S3_INTERFACE_OFF:
            return BucketUnusable(
                f"{self.url}: OSS has its S3 interface, or that interface's V2 signature, turned off for "
                f"this account (error {details['EC']}). Ask Alibaba Cloud's support to turn it on."
            )
        if details.get("Code") == "PublicEndpointForbidden":
            return BucketError(
                f"{self.url}: Alibaba does not let this account use a mainland bucket from the internet, so "
                "only machines in the bucket's own region can reach it. A bucket outside mainland China has "
                "no such limit."
            )
        return super()._translate(error)


class _Credentials(CredentialProvider):  # type: ignore[misc]
    METHOD = "alibaba"

    def __init__(self, fetch: Callable[[], Keys]) -> None:
        self._fetch = fetch

    def load(self) -> Any:
        return DeferredRefreshableCredentials(self._fetch, self.METHOD)


def _forbid_overwrite(params: dict[str, Any], **_: object) -> None:
    if params["headers"].pop("If-None-Match", None):
        params["headers"]["x-oss-forbid-overwrite"] = "true"


def _as_keys(key: str, secret: str, token: str | None = None, expires: str | None = None) -> Keys:
    """botocore asks again 15 minutes before the expiry, which lets Alibaba's SDK renew its own keys."""
    expires = expires or (datetime.now(timezone.utc) + timedelta(minutes=20)).isoformat()
    return {"access_key": key, "secret_key": secret, "token": token, "expiry_time": expires}


def _host_keys() -> Keys:
    """Those that the job was given as secrets, else the machine's role."""
    key, secret, token = (
        os.environ.get(f"ALIBABA_CLOUD_{name}")
        for name in ("ACCESS_KEY_ID", "ACCESS_KEY_SECRET", "SECURITY_TOKEN")
    )
    return _as_keys(key, secret, token) if key and secret else _role_keys()


def _role_keys() -> Keys:
    try:
        role = _read_role("")
        keys = json.loads(_read_role(role.strip()) or "{}") if role else {}
    except (OSError, ValueError) as error:
        raise BucketError(f"The machine's RAM role cannot be read: {error}") from None
    if "AccessKeyId" not in keys:
        raise AccessDenied("The machine has no RAM role.")
    return _as_keys(keys["AccessKeyId"], keys["AccessKeySecret"], keys["SecurityToken"], keys["Expiration"])


def _read_role(name: str) -> str | None:
    """A busy machine can miss an answer."""
    read = partial(read_metadata, _METADATA, _ROLE_PATH + name, "X-aliyun-ecs-metadata-token", {})
    for _ in range(METADATA_TRIES - 1):
        with suppress(OSError):
            return read()
    return read()


def _user_keys(profile: str | None) -> Keys:
    from trainrig.inventories import logins

    try:
        return _as_keys(*logins.alibaba_keys(profile))
    except logins.NoLogin as error:
        raise AccessDenied(f"{error} Log in with: aliyun configure") from None
    except logins.LoginUnreachable as error:
        raise BucketError(f"{error} Check your network.") from None
