"""Figures for whatever stands in for a training."""

from sft_core.training.stats import TrainingStats

SOME_STATS = TrainingStats(
    steps=1,
    tokens=100,
    train_seconds=1,
    resumed_from=None,
    loss=2,
    best_step=None,
    trainable_parameters=10,
    total_parameters=1000,
    dtype="float32",
    optimizer="adamw_torch_fused",
    processes=1,
    path="tree",
    plain_because=None,
    attention="prefix_tree",
    sharing_ratio=1,
    tokens_per_second=100,
    micro_batch_tokens=2048,
    checkpointed_passes=0,
    peak_memory_bytes=1 << 30,
)
