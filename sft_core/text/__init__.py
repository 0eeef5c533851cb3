"""From examples to token ids, and the spans of them to train on."""
