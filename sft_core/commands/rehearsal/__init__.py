"""`sft doctor --train`: a short training on random weights, which proves a host for a recipe."""
