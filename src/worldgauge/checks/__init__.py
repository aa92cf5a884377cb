"""One package a question, each turning rollouts into measures and verdicts. The modules beside them are shared."""
