"""What kind of model a recipe trains."""
