"""Reads OTLP from files, folders and standard input, one request at a time.

`paths.py` finds the files. `formats.py` detects each file's format from its content and splits it into
requests, with `json_documents.py` for JSON. `requests.py` tells traces from logs and parses them.
"""

from fleetlens.replay.files.paths import read_paths

__all__ = ["read_paths"]
