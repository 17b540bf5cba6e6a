"""Decodes OTLP protobuf into columns, for all the requests of a batch at once.

Start with `spans.py`, then read `columns.py` for the two forms that it returns. `attributes.py` decodes
key-value pairs, `schema.py` adapts the OTLP messages for Arrow, and `logs.py` decodes log requests.
"""

from fleetlens_collector.decoding.logs import decode_logs
from fleetlens_collector.decoding.spans import decode_batch, decode_spans

__all__ = ["decode_batch", "decode_logs", "decode_spans"]
