"""OTLP from files, folders and standard input. Content decides the format, and nothing is read whole."""

from fleetlens.replay.files.paths import read_paths

__all__ = ["read_paths"]
