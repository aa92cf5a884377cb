"""A claim that can be proved wrong: `Experiment` and `run_experiment`."""
