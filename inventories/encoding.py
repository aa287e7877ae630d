"""Text files, however an editor saved them."""

from __future__ import annotations

import io
import json
import math

from charset_normalizer import from_bytes


def decode_text(data: bytes) -> str:
    """Decodes UTF-8, UTF-16, UTF-32 or Windows-1252, with "\\n" line ends. Raises UnicodeError for others."""
    # JSON's rule for telling the forms of Unicode apart, with or without a BOM, is also YAML's.
    encodings = [json.detect_encoding(data).removesuffix("-sig"), "cp1252"]
    # With a sample of one byte, the first encoding that fits wins. Statistics misread short files.
    match = from_bytes(
        data, steps=1, chunk_size=1, threshold=math.inf, cp_isolation=encodings, preemptive_behaviour=False
    ).best()
    if match is None:
        raise UnicodeError("it is not a text file")
    return io.StringIO(str(match), newline=None).read()
