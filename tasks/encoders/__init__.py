"""Encoders. A spec describes a model without torch; its weights are loaded only on a cache miss."""
