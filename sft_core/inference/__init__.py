"""Using a finished model: an engine, its replicas, their jobs, and servers that generate."""
