"""One module a question: each turns rollouts into measures and verdicts."""
