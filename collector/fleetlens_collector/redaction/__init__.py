"""Removes secrets, and optionally all content, before anything is written to ClickHouse or forwarded.

By default this happens after the spool, so the spool's files hold the requests unredacted. So do the files
that are set aside. Only when `redaction.store_content` is false does redaction happen before the spool.

`scrubber.py` finds and replaces sensitive text. `spans.py` applies it to whole spans, and `steps.py` to steps
and scores. `no_content.py` runs before both when `redaction.store_content` is false. `prompts.py` prepares
the prompts from which variants are learned. `clean_histories.py` skips the messages that a call repeats.
"""

from collections.abc import Sequence

import pyarrow as pa

from fleetlens_collector.decoding.columns import SpanColumns
from fleetlens_collector.redaction.no_content import ContentStripper
from fleetlens_collector.redaction.prompts import PromptRedactor
from fleetlens_collector.redaction.scrubber import Scrubber
from fleetlens_collector.redaction.spans import SpanRedactor
from fleetlens_collector.redaction.steps import StepRedactor
from fleetlens_core.model.score import Score
from fleetlens_core.settings import Settings


class Redactor:
    """Applies the `redaction` settings. Threads may share one instance."""

    def __init__(self, settings: Settings) -> None:
        scrubber = Scrubber(settings.redaction)
        self._spans = SpanRedactor(settings, scrubber)
        self._steps = StepRedactor(scrubber)
        self._prompts = PromptRedactor(scrubber, store_content=settings.redaction.store_content)
        self._stripper = None if settings.redaction.store_content else ContentStripper(settings)

    def spans(self, columns: SpanColumns) -> SpanColumns:
        return self._spans.redact(self._stripper.spans(columns) if self._stripper else columns)

    def steps(self, steps: pa.Table) -> pa.Table:
        return self._steps.steps(self._stripper.steps(steps) if self._stripper else steps)

    def prompts(self, prompts: pa.Table) -> pa.Table:
        return self._prompts.prompts(prompts)

    def scores(self, scores: Sequence[Score]) -> list[Score]:
        return self._steps.scores(scores)
