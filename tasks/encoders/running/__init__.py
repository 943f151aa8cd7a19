"""Feeding a loaded model quickly. It needs torch, torchvision and PIL alone, so it runs on a bare GPU machine."""
