"""The `calibration` check and its parts."""
