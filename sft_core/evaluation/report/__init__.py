"""The evidence for a decision: one HTML page, and the same in Markdown for the UI and the card."""
