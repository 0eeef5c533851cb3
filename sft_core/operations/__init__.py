"""Support for unattended runs: webhook messages, stalls, schedules, and a run's later status."""
