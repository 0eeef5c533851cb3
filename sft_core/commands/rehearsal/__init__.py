"""`sft doctor --train`: a rehearsal, which tests a host by training briefly on random weights."""
