"""The work of each step, as a library that knows nothing of Prefect."""
