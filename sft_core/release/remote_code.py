"""A model's `auto_map`, which names the Python files that `trust_remote_code` would run."""

import json
from collections.abc import Collection
from pathlib import Path

CONFIGS = ("config.json", "tokenizer_config.json")


def without_missing_code(config: Path, files: Collection[str]) -> bytes:
    """The config, without the entries of `auto_map` whose Python files are not among `files`.

    transformers saves the code that it has run. Where it ran its own classes, it still copies the
    base model's map, and loading with `trust_remote_code` then fails.
    """
    fields = json.loads(config.read_bytes())
    if not isinstance(classes := fields.pop("auto_map", None), dict):
        return config.read_bytes()
    if kept := {name: each for name, each in classes.items() if _is_there(each, files)}:
        fields["auto_map"] = kept
    return (json.dumps(fields, indent=2) + "\n").encode()


def _is_there(reference: str | list[str | None], files: Collection[str]) -> bool:
    """`module.Class`, or `owner/repo--module.Class`; for a tokenizer, a slow and a fast one."""
    names = [reference] if isinstance(reference, str) else filter(None, reference)
    return all("--" in name or f"{name.rpartition('.')[0]}.py" in files for name in names)
