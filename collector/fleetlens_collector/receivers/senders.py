"""Decides from a request's headers who the sender is, and what the sender may send."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache

from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest
from opentelemetry.proto.logs.v1.logs_pb2 import LogRecord

from fleetlens_collector.otlp.parse import Parsed
from fleetlens_collector.receivers.allowance import Allowance
from fleetlens_collector.receivers.replies import Reason, RefusalError
from fleetlens_collector.record import Signal
from fleetlens_core.access import Access
from fleetlens_core.clock import Clock
from fleetlens_core.conventions.events import EVALUATION_EVENT
from fleetlens_core.model.owners import Limits
from fleetlens_core.model.score import Source
from fleetlens_core.settings import Settings
from fleetlens_core.settings.access import Scope


@dataclass(frozen=True, slots=True)
class Sender:
    source: Source
    """The source that is stored with this sender's scores."""
    scores_only: bool = False
    """True for a token that has the score scope but not the ingest scope."""
    where: Limits = field(default_factory=dict)
    allowance: Allowance | None = None


_AGENT = Sender(Source.AGENT)


class Senders:
    def __init__(self, settings: Settings, clock: Clock) -> None:
        self._access = Access(settings)
        # Tokens with the same name, such as the two of a rotation, share the lowest of their rates.
        rates = ((each.bytes_per_second, each.name) for each in settings.access.tokens)
        limited = sorted(((rate, name) for rate, name in rates if rate and name), reverse=True)
        self._allowances = {name: Allowance(name, rate, clock) for rate, name in limited}
        # Cached, because parsing a host name costs as much as parsing a small request.
        self._allows_host = lru_cache(maxsize=64)(self._access.allows_host)

    def identify(self, signal: Signal, headers: Mapping[str, str]) -> Sender:
        """Check the host, the origin and the token. Raise `RefusalError` if the request is not allowed."""
        host = headers.get(":authority") or headers.get("host", "")
        if not self._allows_host(host):
            message = f"The host name {host[:100]!r} is not allowed. Add it to access.allowed_hosts."
            raise RefusalError(Reason.FORBIDDEN, message)
        if "origin" in headers and headers["origin"].partition("://")[2].lower() != host.lower():
            raise RefusalError(Reason.FORBIDDEN, "Requests from web pages of another origin are refused.")
        if not self._access.needs_token:
            return _AGENT
        caller = self._access.caller(headers.get("authorization"))
        if caller is None:
            message = "The token is missing or unknown. Send the header Authorization: Bearer <token>."
            raise RefusalError(Reason.UNAUTHENTICATED, message)
        scopes, allowance = caller.scopes, self._allowances.get(caller.name)
        if signal is Signal.LOGS and Scope.SCORE in scopes:
            return Sender(Source.GRADER, Scope.INGEST not in scopes, caller.where, allowance)
        if Scope.INGEST not in scopes:
            raise RefusalError(Reason.FORBIDDEN, f"Sending {signal} needs a token with the ingest scope.")
        return Sender(Source.AGENT, False, caller.where, allowance) if caller.where or allowance else _AGENT


def keep_scores(logs: Parsed) -> Parsed:
    """Reject every log record that is not a score. Others become steps, which a grader may not write."""
    request = ExportLogsServiceRequest.FromString(logs.payload)
    rejected = 0
    for resource in request.resource_logs:
        for scope in resource.scope_logs:
            scores = [record for record in scope.log_records if _is_score(record)]
            rejected += len(scope.log_records) - len(scores)
            scope.ClearField("log_records")
            scope.log_records.extend(scores)
    if not rejected:
        return logs
    message = f"A token with only the score scope may send only {EVALUATION_EVENT} events."
    return Parsed(request.SerializeToString(), logs.items - rejected, rejected, message)


def _is_score(record: LogRecord) -> bool:
    names = {each.value.string_value for each in record.attributes if each.key == "event.name"}
    return ({record.event_name} if record.event_name else names) == {EVALUATION_EVENT}
