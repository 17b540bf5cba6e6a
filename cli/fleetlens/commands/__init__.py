"""One file for each subcommand. Each imports the pipeline only when it runs, so that `--help` is quick."""
