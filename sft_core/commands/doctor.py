"""`sft doctor`: whether this host can train and publish, and how to fix what is wrong."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator
from importlib.metadata import PackageNotFoundError, distribution, version
from importlib.util import find_spec
from typing import Literal

from huggingface_hub import HfApi, get_token
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sft_core.base.errors import Failure
from sft_core.base.frozen import Frozen
from sft_core.config.settings.operations import WEBHOOK_VARIABLE
from sft_core.host.hardware import AMPERE, cpu_precision, gpus
from sft_core.inference.llama_server import INSTALL, QUANTIZER, SERVER, llama_cpp_version
from sft_core.remote import hub
from sft_core.store import Home

_NEW_TOKEN = "Set HF_TOKEN to a token that may write, or run `hf auth login`."
_CUDA_TORCH = "Install a torch for this driver's CUDA: https://pytorch.org/get-started/locally"
_MOST_LINES = 8

Status = Literal["ok", "warning", "failed"]


class Check(Frozen):
    name: str
    status: Status
    """A warning limits what the host can do; a failure would stop a run."""
    found: str
    remedy: str | None = None


Finding = tuple[Status, str, str | None]


def examine(home: Home) -> Iterator[Check]:
    checks = {
        "packages": _packages,
        "GPUs": _gpus,
        "flash-attn": _flash_attention,
        "DeepSpeed": _deepspeed,
        "llama.cpp": _llama_cpp,
        "Hub token": _token,
        "disk": lambda: _disk(home),
        "webhook": _webhook,
    }
    for name, check in checks.items():
        try:
            status, found, remedy = check()
        except Failure as failure:
            status, found, remedy = "failed", str(failure), None
        yield Check(name=name, status=status, found=found, remedy=remedy)


def _packages() -> Finding:
    """pip only warns when it replaces a package that another one needs."""
    unmet = sorted(set(_unmet("this command", Requirement("sft"), set())))
    if not unmet:
        return "ok", "each requirement is met", None
    lines = [f"{needs}, but {found or 'none'} is installed" for needs, found in unmet]
    more = [f"and {len(lines) - _MOST_LINES} more"] if len(lines) > _MOST_LINES else []
    remedy = (
        "Install sft again, in a new environment. Keep vLLM, and any other program that pins its "
        "packages, in an environment of its own."
    )
    # One that is missing may have been left out on purpose, with the part that uses it.
    status: Status = "failed" if any(found for _, found in unmet) else "warning"
    return status, "\n".join(lines[:_MOST_LINES] + more), remedy


def _unmet(who: str, wanted: Requirement, seen: set[tuple[str, str]]) -> Iterator[tuple[str, str]]:
    """Each broken requirement of this one or below it, with the version that is there, if any."""
    needs = f"{who} needs {wanted.name}{wanted.specifier}"
    try:
        found = distribution(wanted.name)
    except PackageNotFoundError:
        yield needs, ""
        return
    if not wanted.specifier.contains(found.version, prereleases=True):
        yield needs, found.version
    for extra in ("", *wanted.extras):
        if (visit := (canonicalize_name(wanted.name), extra)) not in seen:
            seen.add(visit)
            for each in map(Requirement, found.requires or ()):
                if not each.marker or each.marker.evaluate({"extra": extra}):
                    yield from _unmet(wanted.name, each, seen)


def _gpus() -> Finding:
    if gpus():
        if error := _error_of("import torch; torch.ones(1, device='cuda').item()"):
            return "failed", error, _CUDA_TORCH
        listed = (f"{gpu.index}: {gpu.name}, {gpu.memory / 2**30:.0f} GiB" for gpu in gpus())
        return "ok", "\n".join(listed), None
    if shutil.which("nvidia-smi") and version("torch").endswith("+cpu"):
        return "failed", f"there is a driver, but torch is {version('torch')}", _CUDA_TORCH
    return (
        "warning",
        f"none is visible; the CPU trains in {cpu_precision()}",
        "Use --demo here. On a GPU host, check `nvidia-smi` and CUDA_VISIBLE_DEVICES.",
    )


def _flash_attention() -> Finding:
    install = "pip install --no-build-isolation --force-reinstall --no-deps flash-attn"
    if not gpus():
        return "ok", "not needed without a GPU", None
    if all(gpu.capability < AMPERE for gpu in gpus()):
        return "ok", "not used, since it does not run on these GPUs", None
    if not find_spec("flash_attn"):
        remedy = f"This compiles for about an hour: {install}"
        return "warning", "not installed; only models on the plain path would gain", remedy
    if error := _error_of("import flash_attn"):
        return "failed", error, install
    return "ok", version("flash-attn"), None


def _deepspeed() -> Finding:
    if error := _error_of("import deepspeed.launcher.launch"):
        remedy = "Run `make setup` again. On a GPU host, point CUDA_HOME at a CUDA toolkit."
        return "failed", error, remedy
    return "ok", version("deepspeed"), None


def _llama_cpp() -> Finding:
    if missing := [name for name in (SERVER, QUANTIZER) if not shutil.which(name)]:
        return "warning", f"no {' or '.join(missing)}, so no GGUF can be exported", INSTALL
    try:
        return "ok", llama_cpp_version(), None
    except Failure as failure:
        return "warning", str(failure), INSTALL


def _token() -> Finding:
    if not get_token():
        return "warning", "none, so nothing can be published", _NEW_TOKEN
    try:
        with hub.calling("the token"):
            account = HfApi().whoami()
    except Failure as failure:
        if isinstance(failure, hub.Refused) and failure.fault.status == 401:
            return "failed", "the Hub refuses it", _NEW_TOKEN
        return "warning", str(failure), "Check the network, HF_ENDPOINT and HF_HUB_OFFLINE."
    token = account.get("auth", {}).get("accessToken", {})
    if token.get("role") not in ("read", "fineGrained"):
        return "ok", account["name"], None
    scopes = token.get("fineGrained", {}).get("scoped", ())
    writable = [each["entity"] for each in scopes if "repo.write" in each.get("permissions", ())]
    if not writable:
        return "warning", f"{account['name']}, read-only", _NEW_TOKEN
    names = ", ".join(each.get("name", "a repository") for each in writable)
    return "ok", f"{account['name']}, and may write to {names}", None


def _disk(home: Home) -> Finding:
    try:
        home.is_locked("doctor")
    except Failure as failure:
        return "failed", str(failure), "Point SFT_HOME at a folder that you may write to."
    free = shutil.disk_usage(home.root).free / 1e9
    found = f"{free:,.0f} GB free in {home.root}"
    if free >= 20:
        return "ok", found, None
    return "warning" if free >= 1 else "failed", found, "Run `sft gc`, or move SFT_HOME."


def _webhook() -> Finding:
    if os.environ.get(WEBHOOK_VARIABLE):
        return "ok", f"{WEBHOOK_VARIABLE} is set", None
    remedy = "Set it, or the variable that notify.webhook_env names, to get a message for each run."
    return "warning", f"{WEBHOOK_VARIABLE} is not set", remedy


def _error_of(code: str) -> str | None:
    """The error from running this code, in a new process since a broken library may crash it."""
    done = subprocess.run([sys.executable, "-Pc", code], capture_output=True, text=True)
    last = done.stderr.strip().rpartition("\n")[2] or f"exit status {done.returncode}"
    return last if done.returncode else None
