"""The base model: fetching its files, loading it, and computing losses on rows of tokens."""
