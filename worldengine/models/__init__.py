"""One folder for each model family, and `wan`, the networks that they share."""
