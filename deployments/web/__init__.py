"""Prefect's server, with each run's decision at the top of its page and its report a click away."""
