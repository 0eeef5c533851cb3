"""What a user asks between runs: eval, compare, sweep and reproduce. None moves a champion."""
