"""Scoring models on held-out rows, and the gate."""
