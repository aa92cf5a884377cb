"""Which checkpoint will control best? `rank_checkpoints`."""
