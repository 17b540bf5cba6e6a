"""The rows that the stages exchange through tables.

Rows and the structures nested in them are stored, so a new field needs a default and an old one
keeps its name and meaning. Text that is not known is "", a number that is not known is None.
"""

from typing import ClassVar

import msgspec


class Row(msgspec.Struct, kw_only=True, gc=False):
    """Fields are columns of the same names."""

    json_fields: ClassVar[tuple[str, ...]] = ()
    """Fields that are stored as JSON text in a String column."""
