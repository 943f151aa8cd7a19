"""Labelling image files from Python, with a file of `orch fit`."""

from orchestrator.execution.new_images import Labeller

__all__ = ["Labeller"]
