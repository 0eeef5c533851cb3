"""The programs in a recipe: prompt templates, label expressions and `records`, each within limits.

`jinja`, `jmes` and `sandbox` are imported by the sandbox's process, so they import little.
"""
