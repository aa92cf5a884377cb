"""The report: look-up, storage and display. Nothing here computes a measure."""
