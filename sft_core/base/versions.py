"""The versions of libraries, for a record."""

from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version


def installed_versions(*libraries: str) -> dict[str, str]:
    """Of those that are installed. A host may lack one that its run does not need, and sft itself
    may run from a checkout."""
    found = {}
    for library in libraries:
        with suppress(PackageNotFoundError):
            found[library] = version(library)
    return found
