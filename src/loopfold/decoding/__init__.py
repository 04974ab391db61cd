"""Generation for causal models: sampling, drafts, and a decoder for each kind of device."""
