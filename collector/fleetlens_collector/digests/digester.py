"""One digest for each kind of text."""

import json
import re

from fleetlens_collector.digests.hashes import exact_hash
from fleetlens_core.rows.digest import Digest
from fleetlens_core.settings import Settings

_VOLATILE = re.compile(r"\b[0-9a-f-]{16,64}\b|\d{4}-\d\d-\d\d[T ][\d:.]{5,18}Z?")


class Digester:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def arguments(self, value: object, tool: str) -> Digest:
        return self.text(_text(value))

    def result(self, value: object) -> Digest:
        text = _text(value)
        return Digest(fingerprint=exact_hash(_VOLATILE.sub("", text)), chars=len(text))

    def text(self, text: str) -> Digest:
        return Digest(fingerprint=exact_hash(" ".join(text.split())), chars=len(text))


def _text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, sort_keys=True, default=str)
