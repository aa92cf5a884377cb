"""Which measure predicts control? `correlate`."""
