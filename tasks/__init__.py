"""What a worker computes. Nothing here imports `orchestrator` or Ray."""
