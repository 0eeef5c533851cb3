"""One estimate of a training's memory, for batching, the check before a run, and `sft plan`."""
