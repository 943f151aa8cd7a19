"""Everything that needs no Ray: datasets, encoders, geometry, fitting, scoring and metrics.

Nothing in this package imports `orchestrator` or Ray.
"""
