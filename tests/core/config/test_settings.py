"""No setting is accepted and then ignored."""

import ast

from sft_core.config.recipe import known_keys
from tests.support.pipeline import ROOT


def test_every_setting_is_read_by_name_and_none_is_copied_by_matching_names():
    files = [
        file
        for package in ("sft_core", "tasks", "deployments")
        for file in (ROOT / package).rglob("*.py")
        if "config/settings" not in str(file)
    ]
    nodes = [node for file in files for node in ast.walk(ast.parse(file.read_bytes()))]
    read = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    from_run_records = {"keep", "notify", "notify.webhook_env"}

    assert {key for key in known_keys() if key.rpartition(".")[2] not in read} <= from_run_records
    assert "taken_from" not in read
