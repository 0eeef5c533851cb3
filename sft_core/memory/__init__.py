"""The estimate of training's memory that batching, the check before a run and `sft plan` share."""
