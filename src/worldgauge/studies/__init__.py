"""Questions that span runs: did it change, did the claim hold, and which measure predicts control?"""
