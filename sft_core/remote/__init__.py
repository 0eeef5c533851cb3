"""Calls to other hosts: their timeouts, which faults are retried, and the messages for the rest."""
