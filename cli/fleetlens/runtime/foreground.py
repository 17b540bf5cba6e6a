"""What a long-running command shows at its start, and how it learns to stop."""

import signal
import threading

from fleetlens import terminal
from fleetlens_analytics.alerts.links import address
from fleetlens_core.roles import Role
from fleetlens_core.settings import Settings


def stop_signal() -> threading.Event:
    """Set by the first Ctrl-C or SIGTERM. A second one ends the process at once."""
    stopping = threading.Event()

    def stop(number: int, _frame: object) -> None:
        signal.signal(number, signal.SIG_DFL)
        stopping.set()

    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGTERM, stop)
    return stopping


def announce(settings: Settings) -> None:
    label = "Pages and API" if Role.API in settings.roles else "Health"
    lines = [
        f"Fleetlens is running: {', '.join(settings.roles)}",
        f"  {label:<14} {address(settings, settings.port)}",
        f"  {'Store':<14} {settings.clickhouse.url or f'embedded, in {settings.data_dir}'}",
    ]
    if Role.COLLECTOR in settings.roles:
        http = address(settings, settings.otlp_http_port, otlp=True)
        lines += [
            f"  {'OTLP/gRPC':<14} {address(settings, settings.otlp_grpc_port, otlp=True)}",
            f"  {'OTLP/HTTP':<14} {http}",
            "Point an agent at it:",
            f"  export OTEL_EXPORTER_OTLP_ENDPOINT={http}",
            "  export OTEL_EXPORTER_OTLP_PROTOCOL=http/protobuf",
        ]
        if settings.access.tokens:
            lines.append('  export OTEL_EXPORTER_OTLP_HEADERS="Authorization=Bearer%20<an ingest token>"')
    terminal.out.print("\n".join(lines) + "\n", soft_wrap=True)
