"""The row types that the stages exchange through tables.

To follow a span, read `span.py`, `step.py`, `run.py`, `finding.py` and `incident.py`, in that order.

Rows and the structures nested in them are stored. So a new field needs a default, and an existing field must
keep its name and meaning. Unknown text is "", and an unknown number is None.
"""

from typing import ClassVar

import msgspec


class Row(msgspec.Struct, kw_only=True, gc=False):
    """The base class of all rows. Each field is stored in the column of the same name."""

    json_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that are stored as JSON text in a String column."""
