"""Errors and timeouts of Xet, the Hub's transport for large files. Its errors are only text."""

import os
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from huggingface_hub import constants, get_session
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status
from huggingface_hub.utils._xet import abort_xet_session

from sft_core.host.activity import Activity
from sft_core.host.threads import every
from sft_core.remote import policy
from sft_core.remote.policy import Fault

_STATUS = re.compile(r"HTTP status \w+ error \((\d{3}) ([^)]*)\)")
_NETWORK_ERROR = re.compile(r"CAS Client Error|Network error|error sending request")
_DISK_ERROR = re.compile(r"\(os error (13|28|30|122)\)")


def fault_in(error: BaseException) -> Fault | OSError | None:
    """The HTTP, network or disk error that Xet's message describes, or None if it is not Xet's."""
    if not isinstance(error, RuntimeError | OSError):
        return None
    if found := _STATUS.search(text := str(error)):
        return Fault(int(found[1]), f"{found[2]}, by Xet")
    if found := _DISK_ERROR.search(text):
        return OSError(int(found[1]), os.strerror(int(found[1])), constants.HF_HUB_CACHE)
    return Fault(None, text.rpartition(": ")[2]) if _NETWORK_ERROR.search(text) else None


@contextmanager
def uploading(repo_id: str) -> Iterator[None]:
    """Abort an upload that stalls, because Xet has no timeout on its last request. If the Hub
    refuses a write token, ask for one again to get the reason, which Xet drops."""
    activity, gave_up = Activity(), threading.Event()

    def abort_if_stalled() -> None:
        if not activity.has_moved():
            gave_up.set()
            abort_xet_session()

    try:
        with every(policy.long_timeout(), abort_if_stalled):
            yield
    except (RuntimeError, OSError) as error:
        if gave_up.is_set() and "cancelled" in str(error):
            raise TimeoutError(f"the upload stood still for {policy.long_timeout():g} s") from None
        fault = fault_in(error)
        if isinstance(fault, Fault) and not fault.is_retryable and "xet-write-token" in str(error):
            url = f"{constants.ENDPOINT}/api/models/{repo_id}/xet-write-token/main"
            hf_raise_for_status(get_session().get(url, headers=build_hf_headers()))
        raise
