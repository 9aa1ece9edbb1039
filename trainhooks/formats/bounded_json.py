"""Parse JSON from outside, within limits on nesting and on the number of values."""

import json
import re
from typing import Any

from trainhooks.errors import DamageError, FormatError

MAX_VALUES = 2_000_000

_TOKEN = re.compile(r'"[^"]*"?|[\[\]{}]')


def parse(data: bytes | str, name: str, max_depth: int) -> Any:
    """Parse UTF-8 or UTF-16 JSON, with or without a byte-order mark. A key with two different values is an error."""

    def unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        result: dict[str, Any] = {}
        for key, value in pairs:
            if result.setdefault(key, value) is not value and result[key] != value:
                raise FormatError(f"{name} gives {key!r} twice, with different values. Remove one.")
        return result

    try:
        text = data if isinstance(data, str) else data.decode(json.detect_encoding(data))
        _check_limits(text, name, max_depth)
        return json.loads(text, object_pairs_hook=unique)
    except ValueError as error:
        raise DamageError(f"{name} is cut off or is not valid JSON ({error}). Mend it or copy it again.") from error


def _check_limits(text: str, name: str, max_depth: int) -> None:
    # Counting comes first, because parsed values take some thirty times the memory of their text.
    if sum(text.count(mark) for mark in ",[{") > MAX_VALUES or text.count('"') > 4 * MAX_VALUES:
        raise FormatError(f"{name} holds more than {MAX_VALUES:,} values, which is the limit. Check the file.")
    # Without its escapes, a string runs from one quote to the next.
    text, depth = text.replace("\\\\", "").replace('\\"', ""), 0
    for token in _TOKEN.finditer(text):
        mark = text[token.start()]
        depth += (mark in "[{") - (mark in "]}")
        if depth > max_depth:
            raise FormatError(f"{name} is nested more than {max_depth} deep, which is the limit. Check the file.")
        if depth < 0:
            return
