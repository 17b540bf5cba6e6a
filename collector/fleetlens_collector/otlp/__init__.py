"""Turns the body of an OTLP request into protobuf that the rest of the collector can trust.

`compression.py` runs first, and then `parse.py`. Parsing uses `json_request.py` for OTLP/JSON, and `wire.py`
for protobuf that the official parser refuses. `errors.py` has the errors that all of them raise.
"""
