"""The ways to start the pipeline: the `sft` command, the Prefect server and its deployments."""
