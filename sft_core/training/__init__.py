"""Training under the DeepSpeed launcher."""
