"""Keeps secrets out of streams, which show `***`, and out of commands, which hold a placeholder."""

from __future__ import annotations

import json
import os
import re

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterable, Mapping

PLACEHOLDER = r"<secret:(\w+)>"
SHORTEST_SECRET = 4
"""A shorter value occurs by chance in commands and names, so it is masked in logs only."""
_SHORTEST_LINE = 8


def conceal(text: str, secrets: Mapping[str, str]) -> str:
    """Replaces each secret's value with a placeholder that names it. Placeholders stay as they are."""
    names = {value: name for name, value in secrets.items() if len(value) >= SHORTEST_SECRET}
    pattern = "|".join([PLACEHOLDER, *map(re.escape, sorted(names, key=len, reverse=True))])
    return re.sub(pattern, lambda found: found[0] if found[1] else f"<secret:{names[found[0]]}>", text)


def reveal(text: str, secrets: Mapping[str, str]) -> str:
    """Undoes `conceal`."""
    return re.sub(PLACEHOLDER, lambda found: secrets.get(found[1], found[0]), text)


def forms_of(secret: str) -> set[bytes]:
    """The ways in which a program is likely to print the secret."""
    from urllib.parse import quote

    whole = os.fsencode(secret)
    forms = {whole, quote(whole, safe="").encode(), *map(os.fsencode, _escaped(secret))}
    return forms | {line for line in whole.splitlines() if len(line) >= _SHORTEST_LINE}


def _escaped(secret: str) -> set[str]:
    """As it looks inside a printed dict, bytes or JSON, also when one of those is inside another."""

    def once(text: str) -> set[str]:
        literals = [repr(text), ascii(text), repr(os.fsencode(text))[1:], json.dumps(text)]
        literals.append(json.dumps(text, ensure_ascii=False))
        # Beside a double quote, Python escapes single ones.
        return {literal[1:-1] for literal in literals} | {repr(f'{text}"')[1:-2]}

    return {twice for form in once(secret) for twice in (form, *once(form))}


class Mask:
    """Masks a stream of bytes, wherever its chunks happen to break."""

    def __init__(self, secrets: Iterable[str]) -> None:
        forms = {form for secret in filter(None, secrets) for form in forms_of(secret)}
        self._forms = sorted(forms, key=len, reverse=True)
        self._pattern = re.compile(b"|".join(map(re.escape, self._forms))) if forms else None
        self._held = b""

    def feed(self, data: bytes) -> bytes:
        """What is safe to write so far. No data means the end of the stream."""
        if self._pattern is None:
            return data
        text = self._held + data
        cut = self._undecided_from(text) if data else len(text)
        for match in self._pattern.finditer(text):
            if match.start() < cut < match.end():
                cut = match.start()
        self._held = text[cut:]
        return self._pattern.sub(b"***", text[:cut])

    def whole(self, data: bytes) -> bytes:
        """Masks a text that is no part of the stream."""
        return self._pattern.sub(b"***", data) if self._pattern else data

    def _undecided_from(self, text: bytes) -> int:
        for start in range(max(0, len(text) - len(self._forms[0]) + 1), len(text)):
            rest = text[start:]
            if any(len(form) > len(rest) and form.startswith(rest) for form in self._forms):
                return start
        return len(text)
