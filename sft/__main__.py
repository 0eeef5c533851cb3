"""`python -m sft` is the `sft` command, for a checkout that is not installed."""

from deployments.cli import main

main()
