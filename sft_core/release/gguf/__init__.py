"""GGUF files for llama.cpp and Ollama: writing them, and holding each to its original."""
