"""The errors that a statement can raise, grouped by what the caller should do about them."""

from clickhouse_connect.driver.exceptions import ClickHouseError

from fleetlens_core.errors import FleetlensError


class StoreError(FleetlensError):
    """The statement failed but may succeed later. Unknown failures get this type, so they are retried."""


class RefusedError(StoreError):
    """ClickHouse will never accept these rows."""


class OverLimitError(StoreError):
    """The statement exceeded its time or memory limit."""


class AccessDeniedError(StoreError):
    """The ClickHouse user lacks a grant."""


class FencedError(StoreError):
    """The process's lease has run out, so another replica may be doing this work. See `fence.py`."""


class HandedOverError(FencedError):
    """The work is now another replica's, so this job must stop."""


class NoSuchPartError(StoreError):
    """The data part was merged, dropped or detached."""


# CANNOT_PARSE_TEXT, CANNOT_PARSE_ESCAPE_SEQUENCE, CANNOT_PARSE_QUOTED_STRING,
# CANNOT_PARSE_INPUT_ASSERTION_FAILED, CANNOT_CONVERT_TYPE, CANNOT_PARSE_NUMBER, INCORRECT_DATA,
# TOO_LARGE_ARRAY_SIZE, TOO_LARGE_STRING_SIZE, VALUE_IS_OUT_OF_RANGE_OF_DATA_TYPE,
# CANNOT_INSERT_NULL_IN_ORDINARY_COLUMN, VIOLATED_CONSTRAINT
_REFUSED = {6, 25, 26, 27, 70, 72, 117, 128, 131, 321, 349, 469}
# TOO_MANY_ROWS, TIMEOUT_EXCEEDED, TOO_SLOW, MEMORY_LIMIT_EXCEEDED, TOO_MANY_ROWS_OR_BYTES
_OVER_LIMIT = {158, 159, 160, 241, 396}
_KINDS: dict[int | None, type[StoreError]] = {
    **dict.fromkeys(_REFUSED, RefusedError),
    **dict.fromkeys(_OVER_LIMIT, OverLimitError),
    232: NoSuchPartError,
    497: AccessDeniedError,
}


def translate(error: ClickHouseError | OSError) -> StoreError:
    kind = _KINDS.get(getattr(error, "code", None), StoreError)
    return kind(f"ClickHouse: {str(error)[:600]}")
