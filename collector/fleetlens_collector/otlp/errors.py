"""Why a whole request cannot be read. Sending it again will not help."""

from fleetlens_core.errors import FleetlensError


class MalformedError(FleetlensError):
    """The bytes are not what they claim to be."""


class TooLargeError(FleetlensError):
    def __init__(self, limit: int) -> None:
        super().__init__(
            f"The request is larger than {limit:,} bytes. Send smaller batches, or raise limits.request_bytes."
        )


class UnsupportedError(FleetlensError):
    """A content type or compression that is not read."""
