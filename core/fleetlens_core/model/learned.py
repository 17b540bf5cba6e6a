"""What the fleet-wide jobs have learned, such as each agent's norms, as the other stages see it."""

from collections.abc import Mapping
from typing import Any, TypeVar

import msgspec

T = TypeVar("T")


class Learned:
    """An in-memory snapshot of values by topic and key. Reading it does no I/O, so detectors stay pure.

    `queries.learned.refresh_learned` fills it from the store.
    """

    def __init__(self, values: Mapping[tuple[str, str], Any] | None = None) -> None:
        self._texts = {topic_key: msgspec.json.encode(value) for topic_key, value in (values or {}).items()}
        self._decoded: dict[tuple[str, str], Any] = {}
        self.loaded_at: int | None = None
        """When the values were read from the store. None if they never were."""

    def get(self, topic: str, key: str, value_type: type[T]) -> T | None:
        topic_key = topic, key
        if topic_key not in self._texts:
            return None
        if topic_key not in self._decoded:
            self._decoded[topic_key] = msgspec.json.decode(self._texts[topic_key], type=value_type)
        value: T = self._decoded[topic_key]
        return value

    def load(self, texts: dict[tuple[str, str], bytes], now: int) -> None:
        """Replace all values. `texts` holds the JSON of each value, which is decoded on first use."""
        self._texts, self._decoded, self.loaded_at = texts, {}, now
