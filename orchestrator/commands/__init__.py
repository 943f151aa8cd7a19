"""What each command of `orch` does. `orchestrator.cli` imports one only when it is run."""
