"""The on-disk cache that is shared between runs. Each entry is keyed by a hash of what determines its value.

Ray workers write nothing to it except their copies of model weights.
"""
