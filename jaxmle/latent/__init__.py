"""Inner problems: latent variables that are integrated out, and the local parameters of a batch."""
