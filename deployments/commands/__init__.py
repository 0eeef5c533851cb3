"""The subcommands, by family."""
