"""Errors between the laptop and a host. The class tells the caller whether to retry."""

from __future__ import annotations

from trainrig.inventories.errors import TrainrigError


class RemoteError(TrainrigError):
    """Trying again will not help."""


class Unreachable(RemoteError):
    """No connection, or it dropped or stalled. Trying again may help."""


class SourceChanged(RemoteError):
    """A file of this computer was changed or deleted after it was listed. A new listing may help."""


class LoginRefused(RemoteError):
    """The host accepts none of our keys. A machine that is still booting may do so soon."""


class HostKeyRefused(RemoteError):
    """The host's key is unknown, changed or revoked."""
