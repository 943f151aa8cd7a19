"""The methods: how an image scores each pair, or each concept.

A method that is additive is a function `(cell, points, kind) -> (n, concepts) scores`. Any other is a function
`(cell, points) -> Scorer`. Products with concept vectors are taken in float64, which keeps them out of TF32.
"""
