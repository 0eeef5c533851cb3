"""Taking secrets out of a text before it is shown, stored or sent."""

import logging
import os
import re
from collections.abc import Callable, Sequence

ENDPOINT_KEY_VARIABLE = "SFT_ENDPOINT_KEY"
JUDGE_KEY_VARIABLE = "SFT_JUDGE_KEY"
MODEL_KEY_VARIABLE = "SFT_MODEL_KEY"
PLACEHOLDER = re.compile(r"hidden-[0-9a-f]{12}")
"""Stands for a URL's login or query. `base.private_urls` makes them, and can restore them."""

# Trailing punctuation belongs to the sentence, not to the URL. In schemes other than HTTP, a bare ?
# is a glob's wildcard, and a user name without a password is not a secret.
_QUERY = r"""[^\s"<>]*[^\s"<>'`.,;:)\]}]"""
LOGINS = re.compile(r"(https?://|\w://(?=[^\s/@]*:))([^\s/?]+)(?=@)", re.IGNORECASE)
QUERIES = re.compile(rf"(https?://[^\s?]*\?|\w://[^\s?]*\?(?=[\w.-]+=))({_QUERY})", re.IGNORECASE)
_HUB_TOKEN = re.compile(r"\bhf_[A-Za-z0-9]{30,}")
_SHORTEST_KEY = 8
_key_variables = {"HF_TOKEN", ENDPOINT_KEY_VARIABLE, JUDGE_KEY_VARIABLE, MODEL_KEY_VARIABLE}
_key_variables |= {"AWS_SECRET_ACCESS_KEY", "AWS_SESSION_TOKEN", "FSSPEC_S3_SECRET"}
_key_variables |= {"MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "WANDB_API_KEY"}


def key_in(variable: str) -> str:
    """The key in that environment variable, which from now on is redacted."""
    _key_variables.add(variable)
    return os.environ.get(variable, "").strip()


def redacted(text: str) -> str:
    """The text, with tokens and every URL's login and query replaced by an ellipsis."""
    for variable in tuple(_key_variables):
        if len(key := os.environ.get(variable, "").strip()) >= _SHORTEST_KEY:
            text = text.replace(key, "…")
    text = _HUB_TOKEN.sub("…", text)
    return hide(text, (QUERIES, LOGINS), lambda _: "…")


def hide(text: str, parts: Sequence[re.Pattern[str]], replacement: Callable[[str], str]) -> str:
    """Replace these parts (`LOGINS`, `QUERIES`) of every URL, unless they are hidden already."""

    def replaced(found: re.Match[str]) -> str:
        is_hidden = found[2] == "…" or PLACEHOLDER.fullmatch(found[2])
        return found[0] if is_hidden else found[1] + replacement(found[2])

    for pattern in parts if "://" in text else ():
        text = pattern.sub(replaced, text)
    return text


def redact_logs(*loggers: str) -> None:
    """Redact the records of these loggers, which belong to libraries that log whole URLs."""
    for name in loggers:
        logging.getLogger(name).addFilter(_redact_record)


def _redact_record(record: logging.LogRecord) -> bool:
    record.msg, record.args = redacted(record.getMessage()), ()
    return True
