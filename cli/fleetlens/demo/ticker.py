"""Prints the findings as they are made."""

from rich.text import Text

from fleetlens.terminal import out, printable
from fleetlens_core.model.finding import Finding
from fleetlens_core.store import Store


class Ticker:
    """Shows the first finding of each kind, and every one about a cohort."""

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._url = store, url
        self._shown: set[tuple[str, str]] = set()

    def show_new(self) -> None:
        for finding in self._store.select(
            Finding,
            "FROM findings FINAL WHERE status = 'active'"
            " ORDER BY informational, detected_at DESC LIMIT 1 BY kind, if(trace_id = '', id, '') LIMIT 100",
        ):
            key = finding.kind, "" if finding.trace_id else finding.id
            if key not in self._shown:
                self._shown.add(key)
                link = (
                    f"{self._url}/runs/{finding.trace_id}"
                    if finding.trace_id
                    else f"{self._url}/findings/{finding.id}"
                )
                summary = f"  {printable(finding.summary)}\n"
                out.print(
                    Text.assemble((finding.kind, "bold red"), summary, (f"  {link}", "dim")), soft_wrap=True
                )

    def show_totals(self) -> None:
        [(runs, incomplete)] = self._store.rows("SELECT count(), countIf(state = 'incomplete') FROM runs")
        kinds = self._store.rows(
            "SELECT kind, count() FROM findings FINAL WHERE status != 'withdrawn' GROUP BY kind ORDER BY kind"
        )
        found = ", ".join(f"{count:,} {kind}" for kind, count in kinds) or "none"
        out.print(f"\n{runs:,} runs, {incomplete:,} of them incomplete. Findings: {found}.", soft_wrap=True)
