"""The exception for problems that the user can fix."""


class FleetlensError(Exception):
    """An error whose message states the cause and how to fix it.

    The command prints the message without a traceback and exits with code 2.
    """
