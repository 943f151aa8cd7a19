"""Loaded models. These modules import torch, so only a worker imports them."""
