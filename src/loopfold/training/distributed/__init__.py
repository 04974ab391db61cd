"""Training under torchrun, with DDP or FSDP2."""
