"""Masks a run's secrets in what its job wrote, also in a shell that lacks their values."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

from trainrig.inventories.files import write_atomically
from trainrig.remote.agent.masking import SHORTEST_SECRET, Mask
from trainrig.remote.agent.protocol import Fingerprint
from trainrig.remote.agent.records import read_record
from trainrig.results.record import RunRecord
from trainrig.results.runs import RunFolder

T = TypeVar("T")
FORMAT = 1
_DEEPEST = 10


def read_fingerprints(run: RunFolder) -> list[Fingerprint]:
    stored = read_record(str(run.private / "fingerprints.json")) or {}
    return [Fingerprint.from_record(each) for each in stored.get("fingerprints", ())]


def save_fingerprints(run: RunFolder, fingerprints: Iterable[Fingerprint]) -> None:
    if records := [each.to_record() for each in fingerprints]:
        text = json.dumps({"format": FORMAT, "fingerprints": records})
        write_atomically(run.private / "fingerprints.json", text, private=True)


class Secrets:
    """Knows a run's secrets by their fingerprints, and by the values that this shell has for them."""

    def __init__(self, run: RunFolder, record: RunRecord | None) -> None:
        names = (record.inventory or {}).get("job", {}).get("secrets", ()) if record else ()
        self._fingerprints = read_fingerprints(run)
        self._values = [value for name in names if len(value := os.environ.get(name, "")) >= SHORTEST_SECRET]
        self._mask = Mask(self._values)
        self.unknown = [] if self._fingerprints else [name for name in names if not os.environ.get(name)]
        """The names of those that cannot be masked, in a run that has no fingerprints."""

    def masked(self, text: str) -> str:
        if self._fingerprints:
            from trainrig.remote.agent.fingerprints import mask_text

            text = mask_text(text, self._fingerprints)
        if self._values:
            text = self._mask.whole(text.encode(errors="backslashreplace")).decode(errors="replace")
        return text

    def masked_names(self, values: Mapping[str, T]) -> dict[str, T]:
        return {self.masked(name): value for name, value in values.items()}

    def masked_json(self, value: Any, depth: int = 0) -> Any:
        if depth > _DEEPEST:
            return "..."
        if isinstance(value, dict):
            return {self.masked(name): self.masked_json(item, depth + 1) for name, item in value.items()}
        if isinstance(value, list):
            return [self.masked_json(item, depth + 1) for item in value]
        return self.masked(value) if isinstance(value, str) else value
