"""Reducing each image's scores to a small summary, without ever holding the whole images-by-pairs matrix.

In shapes, `n` counts images, `A` attributes and `O` objects. A pair's number is `attr * O + obj`, so numeric order is
sorted (attribute, object) order. Of two pairs with equal scores, the one with the lower number wins.
"""
