"""One thin Prefect task for each step."""
