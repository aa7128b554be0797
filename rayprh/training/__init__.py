"""Training loops, optimizers and resumable checkpoints."""
