"""Measures what stays on disk after the hot window, with default sampling."""

import time
from contextlib import closing

from fleetlens.replay.simulation import Simulation
from fleetlens_analytics.sampling.job import Sampler
from fleetlens_core.clock import HOUR, SimulatedClock, nanoseconds
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store
from fleetlens_core.store.feeds import TRACKER

_FOR_LONG = ("spans", "summaries", "trace_index", "verdicts", "scores", "notes", "findings")


def after_sweep(server, sent):
    """Advance a stopped server's store past the hot window on a simulated clock, and measure its size."""
    settings, clock = Settings(data_dir=server.data_dir), SimulatedClock(time.time_ns())
    with closing(Store(settings, clock)) as store:
        simulation = Simulation(settings, store)
        simulation.finish()
        simulation.jobs[:] = [job for job in simulation.jobs if job.name in (TRACKER, Sampler.name)]
        began = time.process_time()
        for table in ("hot_spans", "steps"):  # in real use, these merge during the six-hour hot window
            store.command(f"OPTIMIZE TABLE {table} FINAL")
        hot = _bytes(store, "hot_spans")
        simulation.run_at(clock.now() + nanoseconds(settings.sampling.hot_window) + HOUR)
        used = time.process_time() - began
        assert store.scalar("SELECT count() FROM hot_spans") == 0
        kept = store.scalar("SELECT count() FROM spans")
        assert kept == store.scalar("SELECT sum(spans) FROM verdicts FINAL WHERE kept")
        for table in _FOR_LONG:
            store.command(f"OPTIMIZE TABLE {table} FINAL")
        sizes = {table: _bytes(store, table) for table in (*_FOR_LONG, "steps")}
        runs = store.scalar("SELECT count() FROM runs")
    for_long = sum(sizes[table] for table in _FOR_LONG)
    return {
        "later CPU µs a span, in merges and the sweep": round(used / sent.spans * 1e6, 1),
        "% of spans kept": round(100 * kept / sent.spans, 1),
        "% of bytes received that is stored long-term": round(100 * for_long / sent.bytes, 2),
        "% stored long-term, including steps": round(100 * (for_long + sizes["steps"]) / sent.bytes, 2),
        "bytes a hot span, a kept span, a step, a run": [
            round(hot / sent.spans),
            round(sizes["spans"] / kept),
            round(sizes["steps"] / sent.spans),
            round((for_long - sizes["spans"]) / runs),
        ],
    }


def _bytes(store, table):
    sql = "SELECT sum(bytes_on_disk) FROM system.parts WHERE active AND table = {table:String}"
    return store.scalar(sql, {"table": table})
