"""The Prefect flow, which says which step feeds which."""
