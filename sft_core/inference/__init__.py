"""Using a finished model: scoring rows, generating text, merging an adapter, grading answers."""
