"""The `latent` check and its parts."""
