"""`sft doctor`'s check of the installed packages, against pip's own."""

import os
import subprocess
import sys

from sft_core.commands import doctor


def test_a_package_that_another_programs_pins_have_replaced_is_named(tmp_path, monkeypatch):
    assert doctor._packages()[0] == "ok"
    for name, version, more in (("fastapi", "0.1", ""), ("vllm", "1", "Requires-Dist: absent\n")):
        (folder := tmp_path / f"{name}-{version}.dist-info").mkdir()
        (folder / "METADATA").write_text(
            f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more}"
        )
    monkeypatch.syspath_prepend(tmp_path)
    status, found, remedy = doctor._packages()
    by_pip = subprocess.run(
        [sys.executable, "-m", "pip", "check"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        capture_output=True,
        text=True,
    ).stdout.splitlines()

    harmed = {line.split()[0] for line in found.splitlines()}
    assert "prefect" in harmed and harmed == {line.split()[0] for line in by_pip} - {"vllm"}
    assert status == "failed" and "but 0.1 is installed" in found and "vLLM" in remedy
