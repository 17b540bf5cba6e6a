"""`fleetlens demo`: run Fleetlens with a simulated fleet."""

import math
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import timedelta
from pathlib import Path
from random import Random
from typing import TYPE_CHECKING, Annotated

import typer

from fleetlens import terminal
from fleetlens.commands import options
from fleetlens.commands.serve import print_addresses, stop_on_signal
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens_core.settings import Settings

# The demo's runs take only seconds, so it waits less for late spans than the defaults do.
_SHORT_WAITS = {"settle": timedelta(seconds=4), "idle_timeout": timedelta(seconds=20)}
_BACKFILL_CHUNK = 5 * MINUTE


def demo(
    duration: Annotated[str | None, typer.Option(help="Stop after this long, such as 90s or 5m.")] = None,
    config: options.Config = None,
    data_dir: Annotated[
        Path | None,
        typer.Option(
            help="Keep the data in this folder. A later demo there goes on from it.", show_default="temporary"
        ),
    ] = None,
    port: options.Port = None,
    otlp_grpc_port: options.GrpcPort = None,
    otlp_http_port: options.HttpPort = None,
) -> None:
    """Start Fleetlens with a simulated fleet of agents that have problems.

    If the settings name a ClickHouse server or alert destinations, the demo sends its runs and alerts there.
    """
    from fleetlens_core.settings.section import parse_duration

    try:
        seconds = math.inf if duration is None else parse_duration(duration).total_seconds()
    except ValueError as error:
        raise FleetlensError(f"--duration: {error}.") from None
    with ExitStack() as stack:
        data_dir = data_dir or Path(
            stack.enter_context(tempfile.TemporaryDirectory(prefix="fleetlens-demo-"))
        )
        ports = {"port": port, "otlp_grpc_port": otlp_grpc_port, "otlp_http_port": otlp_http_port}
        _run(_for_demo(options.settings(config, {"data_dir": data_dir, **ports})), time.monotonic() + seconds)


def _for_demo(settings: "Settings") -> "Settings":
    if settings.access.tokens or settings.access.tls:
        raise FleetlensError("The demo's agents cannot use tokens or TLS. Use settings without `access`.")
    waits = {
        name: wait for name, wait in _SHORT_WAITS.items() if name not in settings.sampling.model_fields_set
    }
    return settings.model_copy(update={"sampling": settings.sampling.model_copy(update=waits)})


def _run(settings: "Settings", deadline: float) -> None:
    stopping = stop_on_signal()
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter

    from fleetlens.commands.demo_report import DemoReport
    from fleetlens.demo import world
    from fleetlens.demo.fleet import Fleet
    from fleetlens.demo.progress import Progress
    from fleetlens.runtime.server import Server
    from fleetlens_analytics.alerts.links import address

    with Server(settings) as server:
        settings = server.settings
        print_addresses(settings)
        start = time.time_ns()
        progress = Progress(settings.data_dir)
        sent_until = max(start - world.HISTORY, progress.read())
        plan = (
            f"Sending {world.HISTORY // HOUR} hours of a simulated fleet's history, then live traffic."
            if sent_until == start - world.HISTORY
            else "This data directory has an earlier demo's runs. Going on from where it stopped."
        )
        terminal.out.print(
            f"{plan} Findings appear below within a minute. Press Ctrl-C to stop.\n", soft_wrap=True
        )
        report = DemoReport(server.store, address(settings, settings.port))
        exporter = OTLPSpanExporter(f"{address(settings, settings.otlp_http_port)}/v1/traces", timeout=60)
        with closing(Fleet(exporter, sent_until, start, Random())) as fleet:
            while not stopping.is_set() and time.monotonic() < deadline:
                now = time.time_ns()
                sent_until = min(now, sent_until + _BACKFILL_CHUNK)
                progress.write(sent_until)
                fleet.run_until(sent_until)
                if sent_until == now:
                    report.print_new_findings()
                    stopping.wait(1)
        report.print_new_findings()
        report.print_totals()
