"""Support for unattended runs: webhook messages, stalls, schedules, and the fate of a model."""
