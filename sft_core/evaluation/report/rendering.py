"""Filling in an HTML template. Every value is escaped."""

from typing import Any

from jinja2 import Environment, PackageLoader

from sft_core.evaluation.report.tables import UserText, number


def rendered(template: str, **values: Any) -> str:
    """`template` is a path in `sft_core`."""
    loader = PackageLoader("sft_core", "")
    jinja = Environment(loader=loader, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    jinja.globals |= {"number": number, "is_user_text": lambda cell: isinstance(cell, UserText)}
    return jinja.get_template(template).render(values)
