"""Keeps the tensors of an 8-bit optimizer within the size limit of bitsandbytes."""

from typing import Any

from sft_core.base.errors import BadInput
from sft_core.model.layers import parameter_count

# Its kernels take a tensor's size as an int32. The margin is for ZeRO's padding.
MOST_ELEMENTS = 2**31 - 2**16


def split_groups(groups: list[dict[str, Any]], shards: int) -> list[dict[str, Any]]:
    """Split each parameter group that is too large into several with the same settings. ZeRO hands
    the optimizer this rank's shard of a group as one flat tensor, which must be under the limit."""
    most = MOST_ELEMENTS * shards
    parts: list[dict[str, Any]] = []
    for group in groups:
        parts.append(group | {"params": []})
        size = 0
        for parameter in group["params"]:
            if (count := parameter_count(parameter)) > most:
                raise BadInput(
                    f"train.adam_8bit: one of the model's tensors has {count:,} weights, which is "
                    "more than an 8-bit optimizer can count. Turn it off, or use more GPUs."
                )
            if size + count > most:
                parts.append(group | {"params": []})
                size = 0
            parts[-1]["params"].append(parameter)
            size += count
    return parts
