"""Recognises secrets in text where their values are not at hand.

A fingerprint is a secret's length, a salt, a 12-bit checksum and a slow hash. The checksum spares the hash
for nearly every position in the text.
"""

from __future__ import annotations

import hashlib
import os
import zlib
from functools import lru_cache

from .masking import SHORTEST_SECRET, forms_of
from .protocol import Fingerprint

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable

_ROUNDS = 10_000
_SALT = os.urandom(16).hex()


def fingerprints_of(secrets: Iterable[str], known: list[Fingerprint]) -> list[Fingerprint]:
    """`known`, and one more for each form of these secrets that it lacks."""
    forms = {form for secret in secrets if len(secret) >= SHORTEST_SECRET for form in forms_of(secret)}
    new = sorted(form for form in forms if not any(_matches(each, form) for each in known))
    return known + [Fingerprint(len(form), _SALT, _checksum(form), _digest(form, _SALT)) for form in new]


def mask_text(text: str, fingerprints: list[Fingerprint]) -> str:
    data = text.encode(errors="surrogatepass")
    for each in sorted(fingerprints, key=lambda each: -each.length):
        parts = (data[start : start + each.length] for start in range(len(data) - each.length + 1))
        if secret := next((part for part in parts if _matches(each, part)), None):
            data = data.replace(secret, b"***")
    return data.decode(errors="surrogatepass")


def _matches(fingerprint: Fingerprint, data: bytes) -> bool:
    return (
        len(data) == fingerprint.length
        and _checksum(data) == fingerprint.checksum
        and _digest(data, fingerprint.salt) == fingerprint.digest
    )


def _checksum(data: bytes) -> int:
    return zlib.crc32(data) & 0xFFF


@lru_cache(maxsize=4096)
def _digest(data: bytes, salt: str) -> str:
    return hashlib.pbkdf2_hmac("sha256", data, salt.encode(), _ROUNDS).hex()
