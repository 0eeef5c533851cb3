"""A model that stays loaded and answers rows: for `sft.load`, `sft predict` and the server."""
