"""Recipes: their settings, and how a recipe file and a run's options are merged into them."""
