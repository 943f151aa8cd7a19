"""The encoders, which turn images and prompts into embeddings.

A spec describes a model without importing torch. The model's weights are loaded only on a cache miss.
"""
