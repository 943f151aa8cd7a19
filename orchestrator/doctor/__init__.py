"""The checks of `orch doctor`. They take seconds, download no weights, and embed nothing."""
