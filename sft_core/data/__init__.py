"""From a user's files to examples, split and balanced."""
