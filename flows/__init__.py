"""The graph: which step feeds which."""
