"""The values of a row's `first_error` that are not the place of a step."""

CLEAN = -1
"""The solution has no wrong step."""
UNKNOWN = -2
"""The row does not say. Its `answer_is_right` has this value too, where it does not say that."""
