"""Errors that are the user's to mend."""


class FleetlensError(Exception):
    """Names a cause and its remedy. The command prints it without a traceback and exits with 2."""
