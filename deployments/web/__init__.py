"""Prefect's server, plus a banner on each run's page with its outcome and a link to its report."""
