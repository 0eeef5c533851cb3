"""What the `sft` commands do outside a run. Each returns data, which `deployments` prints."""
