"""Many checkpoints in many environments: `sweep`."""
