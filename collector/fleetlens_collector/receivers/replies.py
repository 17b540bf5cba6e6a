"""The answers that a sender can get, for both gRPC and HTTP."""

from enum import Enum

from google.protobuf.message import Message
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceResponse
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceResponse
from prometheus_client import Counter

from fleetlens_collector.otlp.parse import Parsed
from fleetlens_collector.record import Signal

# The delay that senders are asked to wait before a retry. SDKs have ten seconds for all their attempts, and
# drop the batch if they are asked to wait longer.
RETRY_SECONDS = 1

METRICS_DISCARDED = Counter(
    "fleetlens_otlp_metrics_discarded",
    "Requests of OTLP metrics. They are accepted and discarded, because some senders print each refusal.",
)


class Reason(Enum):
    """Why a request was refused, with the HTTP status and gRPC code. Senders retry only UNAVAILABLE."""

    MALFORMED = (400, 3)
    UNAUTHENTICATED = (401, 16)
    FORBIDDEN = (403, 7)
    UNKNOWN_PATH = (404, 12)
    WRONG_METHOD = (405, 12)
    TOO_LARGE = (413, 8)
    UNSUPPORTED = (415, 12)
    UNAVAILABLE = (503, 14)

    def __init__(self, http_status: int, grpc_code: int) -> None:
        self.http_status = http_status
        self.grpc_code = grpc_code


class RefusalError(Exception):
    """The whole request is refused. The message is sent to the sender."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def partial_success(signal: Signal, parsed: Parsed) -> Message:
    """Build the reply for an accepted request that has rejected items or a warning."""
    if signal is Signal.TRACES:
        traces = ExportTraceServiceResponse()
        traces.partial_success.rejected_spans = parsed.rejected
        traces.partial_success.error_message = parsed.message
        return traces
    logs = ExportLogsServiceResponse()
    logs.partial_success.rejected_log_records = parsed.rejected
    logs.partial_success.error_message = parsed.message
    return logs
