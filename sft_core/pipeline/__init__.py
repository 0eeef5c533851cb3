"""The steps, each declared once, and what derives from the declarations, such as the plan."""
