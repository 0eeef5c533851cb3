"""The Prefect flows: the pipeline, which says which step feeds which, and a sweep of its runs."""
