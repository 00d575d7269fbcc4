"""What one record may cost a reader. The writer keeps to the same limits."""

from typing import Optional

import numpy as np

MAX_HEADER_BYTES = 4096
MAX_RECORD_BYTES = 256 * 2**20
MAX_VALUES = 4_000_000
MAX_DEPTH = 32

_NOT_BRACKETS = bytes(set(range(256)) - set(b"[]{}"))


def exceeded(record: bytes) -> Optional[str]:
    """Which limit a line of JSON passes, judged without parsing it."""
    if len(record) > MAX_RECORD_BYTES:
        return f"the record is larger than {MAX_RECORD_BYTES // 2**20} MiB"
    if len(record) <= MAX_VALUES and record.count(b"[") + record.count(b"{") <= MAX_DEPTH:
        return None
    too_many = f"the record holds more than {MAX_VALUES:,} values"
    unescaped = record.replace(b"\\\\", b"").replace(b'\\"', b"")
    if unescaped.count(b'"') > 4 * MAX_VALUES:
        return too_many
    outside_strings = b"".join(unescaped.split(b'"')[::2])
    brackets = np.frombuffer(outside_strings.translate(None, _NOT_BRACKETS), np.uint8)
    if max(outside_strings.count(b","), len(brackets) // 2) > MAX_VALUES:
        return too_many
    opens = (brackets == ord("[")) | (brackets == ord("{"))
    if np.where(opens, 1, -1).cumsum().max(initial=0) > MAX_DEPTH:
        return f"the record is nested more than {MAX_DEPTH} levels deep"
    return None
