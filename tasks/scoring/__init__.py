"""Reducing each image's scores to a small summary, without ever holding the images-by-pairs matrix.

A pair's number is `attr * objects + obj`, so numeric order is sorted (attribute, object) order. Of two equal
scores, the lower number wins.
"""
