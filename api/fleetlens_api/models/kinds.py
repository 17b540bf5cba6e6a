"""The two lists of kinds in the OpenAPI document. Both come from the one `Kind` enum."""

from enum import StrEnum
from typing import TYPE_CHECKING

from fleetlens_core.model.kinds import FINDING_KINDS, Kind

if TYPE_CHECKING:
    FindingKind = Kind
    IncidentKind = Kind
else:
    FindingKind = StrEnum("FindingKind", {kind.name: kind.value for kind in FINDING_KINDS})
    IncidentKind = StrEnum("IncidentKind", {kind.name: kind.value for kind in Kind})
