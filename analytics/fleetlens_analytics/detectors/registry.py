"""Finds every detector by importing each file and folder in this package, and applies them to runs.

A folder's declarations must be importable from its `__init__.py`. The code that a declaration imports must
not import this module, directly or through `cohorts.metrics`, because that would be an import cycle.
"""

import importlib
import pkgutil
from collections.abc import Sequence
from pathlib import Path

from fleetlens_analytics.detectors.detector import Detector
from fleetlens_analytics.detectors.screens import RunScreens
from fleetlens_analytics.detectors.stopping import add_automatic_stop
from fleetlens_analytics.runs.gaps import Gap
from fleetlens_analytics.runs.revision import report_fault
from fleetlens_analytics.runs.tail import Extension
from fleetlens_analytics.runs.view import RunView
from fleetlens_core.model.finding import Finding
from fleetlens_core.model.kinds import FINDING_KINDS, Kind
from fleetlens_core.model.learned import Learned
from fleetlens_core.model.note import OTHER_OWNERS
from fleetlens_core.model.owners import together
from fleetlens_core.settings import Settings


def _find_declarations() -> tuple[Detector, ...]:
    found: dict[Kind, Detector] = {}
    declared_in: dict[Kind, str] = {}
    for module in pkgutil.iter_modules([str(Path(__file__).parent)], f"{__package__}."):
        if module.name == __name__:
            continue
        for value in vars(importlib.import_module(module.name)).values():
            if not isinstance(value, Detector):
                continue
            if found.setdefault(value.kind, value) is not value:
                raise ImportError(
                    f"The finding kind {value.kind} has two declarations, in {declared_in[value.kind]}"
                    f" and in {module.name}. Remove one, or give it its own member of Kind."
                )
            declared_in.setdefault(value.kind, module.name)
    for kind in FINDING_KINDS:
        if kind not in found:
            raise ImportError(
                f"The finding kind {kind} has no declaration. Add a file to {__package__}"
                f" with `DETECTOR = Detector(kind=Kind.{kind.name}, ...)`."
            )
    return tuple(found[kind] for kind in FINDING_KINDS)


DETECTORS = _find_declarations()
"""One for each kind of finding, in the order of `Kind`."""


_SCREENS = tuple(dict.fromkeys(each.screen for each in DETECTORS if each.screen))


def kinds_blinded_by(gap: Gap) -> tuple[Kind, ...]:
    """Return the kinds of finding that may be missed in a run that has this gap."""
    return tuple(detector.kind for detector in DETECTORS if gap in detector.blinded_by)


def new_screens() -> RunScreens:
    """Return the screens for a run that has no steps yet."""
    return RunScreens(tuple([screen() for screen in _SCREENS]))


def assess_run(
    view: RunView, settings: Settings, learned: Learned, detectors: Sequence[Detector] = DETECTORS
) -> dict[str, Finding]:
    """Return the run's findings by id, and add the detectors' measures, details and gaps to `view.run`.

    A detector that raises an error is reported and skipped. No detector reads the results of another.
    """
    run = view.run
    findings: dict[str, Finding] = {}
    for assess in dict.fromkeys(detector.assess for detector in detectors if detector.assess):
        try:
            assessment = assess(view, settings, learned)
        except Exception:
            report_fault(assess.__module__, run.trace_id)
            continue
        run.measures |= assessment.measures
        run.details |= assessment.details
        if assessment.gaps:
            run.gaps = sorted({*run.gaps, *assessment.gaps})
        for finding in assessment.findings:
            finding.trace_id, finding.session_id = run.trace_id, run.session_id
            finding.dimensions = run.dimensions
            finding.owners = together(run.owners, finding.evidence.pop(OTHER_OWNERS, run.owners))
            findings[finding.id] = finding
    add_automatic_stop(view, settings, learned)
    return findings


def extend_run(
    extension: Extension, settings: Settings, learned: Learned, detectors: Sequence[Detector] = DETECTORS
) -> bool:
    """Let each detector update its details from a run's tail. Return False if one needs the whole run."""
    try:
        extends = dict.fromkeys(detector.extend for detector in detectors if detector.extend)
        return all(extend(extension, settings, learned) for extend in extends)
    except Exception:
        report_fault("extension", extension.run.trace_id)
        return False
