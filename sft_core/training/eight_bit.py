"""Keeps 8-bit optimizers within the sizes that bitsandbytes can count."""

from typing import Any

from sft_core.base.errors import BadInput
from sft_core.model.layers import parameter_count

# Its kernels take a tensor's size as an int32. The margin is for ZeRO's padding.
MOST_ELEMENTS = 2**31 - 2**16


def split_groups(groups: list[dict[str, Any]], shards: int) -> list[dict[str, Any]]:
    """ZeRO hands the optimizer one flat tensor for each parameter group: this rank's shard of it.
    So a group whose shard would be too large becomes several with the same settings."""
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
