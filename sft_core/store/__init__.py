"""What is kept in SFT_HOME: step outputs, run records and champions."""
