"""The `hf-specprefill` command: one thin file for each subcommand."""
