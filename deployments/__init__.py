"""How people reach the pipeline: the command, the server and its deployments."""
