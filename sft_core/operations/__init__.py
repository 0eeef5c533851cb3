"""Looking after a host: messages, schedules, health and disk."""
