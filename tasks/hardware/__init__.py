"""A machine's cores and GPUs, and whether torch can use them. `devices`, `fallback` and `probe` need torch."""
