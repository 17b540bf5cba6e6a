"""The subcommands, one file each. A `_report.py` file prints the result of its command.

A command imports the settings and the pipeline inside its function, not at the top of the file. Those imports
take seconds, and `--help` must not wait for them.
"""
