"""The implementation of each `orch` command. `orchestrator.cli` imports a command's module only to run it."""
