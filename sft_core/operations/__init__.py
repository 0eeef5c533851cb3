"""Support for unattended runs: webhook messages, stall detection, and the record of schedules."""
