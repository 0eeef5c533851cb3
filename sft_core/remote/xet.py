"""Xet, which carries the Hub's large files. Its client is native, and its errors are only text."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from huggingface_hub.utils._xet import abort_xet_session

from sft_core.host.activity import Activity
from sft_core.remote import policy
from sft_core.remote.policy import Fault

_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")
_OF_THE_NETWORK = re.compile(r"CAS Client Error|Network error|error sending request")
_OF_THE_DISK = re.compile(r"\(os error (13|28|30|122)\)")


def fault_in(error: BaseException) -> Fault | OSError | None:
    """None if the error is not Xet's."""
    if not isinstance(error, RuntimeError | OSError):
        return None
    if found := _STATUS.search(text := str(error)):
        return Fault(int(found[1]), f"{found[2]}, by Xet")
    if found := _OF_THE_DISK.search(text):
        return OSError(int(found[1]), os.strerror(int(found[1])), constants.HF_HUB_CACHE)
    return Fault(None, text.rpartition(": ")[2]) if _OF_THE_NETWORK.search(text) else None


@contextmanager
def uploading(repo_id: str) -> Iterator[None]:
    """Bounds the one request for which Xet has no timeout, the last of an upload, and finds the
    Hub's reason for a refusal, which Xet drops."""
    activity, over, gave_up = Activity(), threading.Event(), threading.Event()

    def watch() -> None:
        while not over.wait(policy.patience()):
            if not activity.has_moved():
                gave_up.set()
                abort_xet_session()

    threading.Thread(target=watch, daemon=True).start()
    try:
        yield
    except (RuntimeError, OSError) as error:
        if gave_up.is_set() and "cancelled" in str(error):
            raise TimeoutError(f"the upload stood still for {policy.patience():g} s") from None
        fault = fault_in(error)
        if isinstance(fault, Fault) and not fault.is_retryable and "xet-write-token" in str(error):
            url = f"{constants.ENDPOINT}/api/models/{repo_id}/xet-write-token/main"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
        raise
    finally:
        over.set()
