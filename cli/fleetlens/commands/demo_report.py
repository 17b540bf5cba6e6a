"""What `fleetlens demo` prints: findings as they appear, and totals at the end."""

from rich.text import Text

from fleetlens.commands.analyze_prompts import print_prompt_change
from fleetlens.terminal import out, printable
from fleetlens_core.model.prompt import PROMPT_CHANGE
from fleetlens_core.queries.findings import count_findings_by_kind, example_findings
from fleetlens_core.queries.summaries.totals import read_totals
from fleetlens_core.store import Store


class DemoReport:
    """Prints the first finding of each kind about a run, every finding about a cohort, and each diff once."""

    def __init__(self, store: Store, url: str) -> None:
        self._store, self._url = store, url
        self._shown: set[tuple[str, str]] = set()

    def print_new_findings(self) -> None:
        for finding in example_findings(self._store):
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
            change = finding.evidence.get(PROMPT_CHANGE)
            if change and (PROMPT_CHANGE, change["variant"]) not in self._shown:
                self._shown.add((PROMPT_CHANGE, change["variant"]))
                print_prompt_change(change)

    def print_totals(self) -> None:
        totals = read_totals(self._store)
        kinds = count_findings_by_kind(self._store)
        found = ", ".join(f"{count:,} {kind}" for kind, count in kinds.items()) or "none"
        runs = f"{totals.runs:,} runs, {totals.incomplete_runs:,} of them incomplete"
        out.print(f"\n{runs}. Findings: {found}.", soft_wrap=True)
