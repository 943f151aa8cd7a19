"""Running a loaded model quickly on images and prompts.

This package needs only torch, torchvision and PIL, so it runs on a GPU machine without orch's other dependencies.
"""
