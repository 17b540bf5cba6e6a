"""`fleetlens demo`."""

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
from fleetlens_core.clock import HOUR, MINUTE
from fleetlens_core.errors import FleetlensError

if TYPE_CHECKING:
    from fleetlens_core.settings import Settings

# The demo's runs take seconds, so it need not wait as long as a real fleet does for stragglers.
_WAITS = {"settle": timedelta(seconds=4), "idle_timeout": timedelta(seconds=20)}
_BACKFILL_STEP = 5 * MINUTE


def demo(
    duration: Annotated[str | None, typer.Option(help="Stop after this long, such as 90s or 5m.")] = None,
    config: options.Config = None,
    data_dir: Annotated[
        Path | None, typer.Option(help="Keep the data here.", show_default="temporary")
    ] = None,
    port: options.Port = None,
    otlp_grpc_port: options.GrpcPort = None,
    otlp_http_port: options.HttpPort = None,
) -> None:
    """Start Fleetlens with a simulated fleet that has things going wrong.

    A configured ClickHouse gets its runs, and configured destinations get its alerts.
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
        raise FleetlensError("The demo's fleet sends no token and no TLS. Use settings without `access`.")
    waits = {name: wait for name, wait in _WAITS.items() if name not in settings.sampling.model_fields_set}
    return settings.model_copy(update={"sampling": settings.sampling.model_copy(update=waits)})


def _run(settings: "Settings", deadline: float) -> None:
    from fleetlens.runtime.foreground import announce, stop_signal

    stopping = stop_signal()
    from fleetlens.demo import world
    from fleetlens.demo.fleet import Fleet
    from fleetlens.demo.ticker import Ticker
    from fleetlens.runtime.server import Server
    from fleetlens_analytics.alerts.links import address

    with Server(settings) as server:
        settings = server.settings
        announce(settings)
        terminal.out.print(
            f"Sending {world.HISTORY // HOUR} hours of a simulated fleet's history, then live traffic."
            " Findings appear below within a minute. Ctrl-C stops it.\n",
            soft_wrap=True,
        )
        ticker = Ticker(server.store, address(settings, settings.port))
        start = time.time_ns()
        sent_until = start - world.HISTORY
        with closing(Fleet(address(settings, settings.otlp_http_port), start, Random())) as fleet:
            while not stopping.is_set() and time.monotonic() < deadline:
                now = time.time_ns()
                sent_until = min(now, sent_until + _BACKFILL_STEP)
                fleet.run_until(sent_until)
                if sent_until == now:
                    ticker.show_new()
                    stopping.wait(1)
        ticker.show_new()
        ticker.show_totals()
