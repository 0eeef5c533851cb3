"""The base model: its files, and how rows go through it."""
