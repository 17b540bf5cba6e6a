"""The last part of what `fleetlens analyze` prints: how small a loss the cohort scan would find."""

from rich import box
from rich.table import Table
from rich.text import Text

from fleetlens.terminal import out, printable
from fleetlens_analytics.coverage.power import ASSUMPTIONS, scan_power
from fleetlens_core.clock import END_OF_TIME
from fleetlens_core.queries.summaries.coverage import Period
from fleetlens_core.queries.summaries.totals import totals_by_agent
from fleetlens_core.settings import Settings
from fleetlens_core.store import Store

_MAX_AGENTS = 10


def print_power(store: Store, settings: Settings) -> None:
    agents = [agent for agent, *_ in totals_by_agent(store, _MAX_AGENTS)]
    if not agents:
        return
    table = Table(box=box.SIMPLE_HEAD, padding=(0, 1, 0, 0))
    for heading in ("Agent", "Metric", "In an hour", "In a day", ""):
        table.add_column(heading, overflow="fold")
    by_agent = scan_power(store, settings, Period(0, END_OF_TIME), agents)
    for agent, powers in by_agent.items():
        for power in powers:
            losses = (
                f"{loss * 100:.0f} points" if loss else "none" for loss in (power.in_an_hour, power.in_a_day)
            )
            names = (Text(printable(name)) for name in (agent, power.metric))
            table.add_row(*names, *losses, power.reason or "")
    if len(agents) == _MAX_AGENTS:
        table.caption = f"The {_MAX_AGENTS} agents with the most runs"
    out.print("\nThe smallest loss of quality that would be found", style="bold")
    out.print(table)
    if any(power.in_a_day for powers in by_agent.values() for power in powers):
        out.print(ASSUMPTIONS, style="dim")
