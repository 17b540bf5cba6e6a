"""Reads traces and logs from files, folders and standard input, one OTLP request at a time.

`paths.py` finds the files. `formats.py` detects each file's format from its content and splits it, with
`json_documents.py` for JSON. `records.py` hands JSON to the `readers`, which turn other formats into OTLP.
`requests.py` tells traces from logs and parses them.
"""

from fleetlens.replay.files.paths import read_paths

__all__ = ["read_paths"]
