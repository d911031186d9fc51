"""Serialize JSON incrementally, so that a document with every token of a project needs little memory."""

import json
from collections.abc import Iterator
from itertools import islice
from typing import Any

_BATCH_SIZE = 1_000


def iter_json_chunks(value: Any) -> Iterator[str]:
    """Like `json.dumps`, but an iterator is an array, and is consumed only when the output reaches it."""
    if isinstance(value, Iterator):
        yield "["
        for index, item in enumerate(value):
            yield ", " if index else ""
            yield from iter_json_chunks(item)
        yield "]"
    elif isinstance(value, dict) and any(isinstance(item, Iterator) for item in value.values()):
        yield "{"
        for index, (key, item) in enumerate(value.items()):
            yield f"{', ' if index else ''}{json.dumps(key)}: "
            yield from iter_json_chunks(item)
        yield "}"
    else:
        yield json.dumps(value)


def iter_json_text(value: Any) -> Iterator[str]:
    """Yield the document and a final newline, in pieces large enough to write efficiently."""
    chunks = iter_json_chunks(value)
    while batch := list(islice(chunks, _BATCH_SIZE)):
        yield "".join(batch)
    yield "\n"
