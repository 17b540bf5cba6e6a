"""Counts a request's spans or log records before it is parsed, which takes far more memory than its bytes."""

from collections.abc import Iterator
from contextlib import suppress

from fleetlens_collector.otlp import wire
from fleetlens_collector.otlp.errors import MalformedError, TooLargeError

_ITEM_PATH = (1, 2, 2)  # the field numbers of resources, scopes and items, for traces and logs alike
_SMALLEST_ITEM_BYTES = 2
_MOST_FIELDS_PER_ITEM = 7  # with a resource and a scope of its own


def check_count(items: int, limit: int) -> None:
    if items > limit:
        raise TooLargeError(limit, "limits.request_spans", "spans or log records")


def check_protobuf(body: bytes, limit: int) -> None:
    """Stops at the limit. Bytes that it cannot follow are left for the parser to judge."""
    if len(body) <= _SMALLEST_ITEM_BYTES * limit:
        return
    items = 0
    with suppress(MalformedError):
        for fields, is_item in enumerate(_walk(memoryview(body), _ITEM_PATH)):
            items += is_item
            check_count(max(items, fields // _MOST_FIELDS_PER_ITEM), limit)


def check_json(document: object, limit: int) -> None:
    """A request, a resource and a scope each have one list, under several names."""
    level = [document]
    for _ in _ITEM_PATH:
        values = (value for each in level if isinstance(each, dict) for value in each.values())
        level = [child for value in values if isinstance(value, list) for child in value]
        check_count(len(level), limit)


def _walk(message: memoryview, path: tuple[int, ...]) -> Iterator[bool]:
    """For each field down to the items, whether it is one."""
    for number, wire_type, content in wire.fields(message):
        on_path = number == path[0] and wire_type == wire.DELIMITED
        yield on_path and len(path) == 1
        if on_path and len(path) > 1:
            yield from _walk(content, path[1:])
