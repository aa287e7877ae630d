"""The user's cloud logins, which a process makes once for both machines and buckets.

A second session would ask an MFA profile for another code. Each SDK is imported when it is used.
"""

from __future__ import annotations

import logging
import os
import threading
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

BOTO_LOCK = threading.Lock()
"""Held while a client is made, which a boto3 session does not allow in several threads at once."""
_ALIBABA_FILES = (".aliyun/config.json", ".alibabacloud/credentials.ini")


class NoLogin(Exception):
    """There are no credentials, or the cloud would not renew them."""


class LoginUnreachable(Exception):
    """The service that renews the login gave no answer."""


@dataclass
class _Login:
    session: Any
    version: object
    is_refused: bool = False


_logins: dict[tuple[object, ...], _Login] = {}
_lock = threading.Lock()


def aws_session(profile: str | None) -> Any:
    """The boto3 session of a profile, or of the default chain."""
    # A login can come from any file or command, so a refused one is always read again.
    return _shared("AWS_", profile, lambda: new_aws_session(profile), version=object())


def new_aws_session(profile: str | None = None, key: str | None = None) -> Any:
    """With a fixed `key`, the user's profiles have no say."""
    import boto3
    import botocore.session

    no_profile = {
        "profile": (None, None, None, None),
        "config_file": (None, None, os.devnull, None),
        "credentials_file": (None, None, os.devnull, None),
    }
    core = botocore.session.Session(session_vars=no_profile if key else None)
    core.register_component("data_loader", _aws_models())
    return boto3.Session(key, key, botocore_session=core, profile_name=profile)


def alibaba_keys(profile: str | None) -> tuple[str, str, str | None]:
    """The key, secret and token that hold now. Raises NoLogin or LoginUnreachable.

    The SDK's own errors and log lines are dropped, because they quote the signed request for a role.
    """
    from alibabacloud_credentials.client import Client
    from alibabacloud_credentials.provider import CLIProfileCredentialsProvider
    from Tea.exceptions import RetryError

    def log_in() -> Any:
        return Client(provider=CLIProfileCredentialsProvider(profile_name=profile) if profile else None)

    logging.getLogger("credentials").disabled = True
    # Each new default chain starts a thread that never ends, so one is made only when its files have changed.
    version = [path.stat().st_mtime_ns for name in _ALIBABA_FILES if (path := Path.home() / name).exists()]
    try:
        keys = _shared("ALIBABA_CLOUD_", profile, log_in, version).get_credential()
    except Exception as error:
        # The default chain keeps only the text of each provider's error.
        if isinstance(error, RetryError) or "HTTPSConnectionPool" in str(error):
            raise LoginUnreachable("Alibaba Cloud's login service does not answer.") from None
        forget_logins("ALIBABA_CLOUD_")
        raise NoLogin("Alibaba Cloud has no valid login.") from None
    return keys.access_key_id, keys.access_key_secret, keys.security_token


def forget_logins(*prefixes: str) -> None:
    """Has refused logins read afresh. A cloud is named by how its environment variables start."""
    with _lock:
        for key, login in _logins.items():
            login.is_refused |= key[0] in prefixes


def _shared(prefix: str, profile: str | None, log_in: Callable[[], Any], version: object) -> Any:
    variables = frozenset(item for item in os.environ.items() if item[0].startswith(prefix))
    # A forked process must not share its parent's connections.
    key = (prefix, profile, variables, os.getpid())
    with _lock:
        known = _logins.get(key)
        if known is None or (known.is_refused and known.version != version):
            known = _logins[key] = _Login(log_in(), version)
        return known.session


@cache
def _aws_models() -> Any:
    """Parsing EC2's model takes most of a second, and each new login would repeat it."""
    from botocore.loaders import create_loader

    return create_loader()
