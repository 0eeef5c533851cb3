"""Whether a verifier reads its solutions: junk to train on, probes, and a blind baseline."""
