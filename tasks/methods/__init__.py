"""The methods, each of which scores images against attribute-object pairs in its own way.

In the formulas, `x` is an image's point, `s` is the geometry's similarity, `(a, o)` is a pair and `k` is a concept.
"""
