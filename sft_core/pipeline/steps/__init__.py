"""One module for each step. `sft_core/config/steps.py` lists them in order."""
