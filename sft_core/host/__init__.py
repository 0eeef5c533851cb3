"""This machine: its hardware, locks on its devices, child processes and workers."""
