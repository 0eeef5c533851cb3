"""The subcommands of `sft`, grouped by topic."""
