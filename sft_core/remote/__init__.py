"""Calls to other hosts: how long they may take, which faults are retried, and what is said."""
