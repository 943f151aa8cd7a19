# A small sweep that needs no data: DINOv2-small on drawings of coloured and patterned figures.
name: demo
description: |
  Can one drawing of each seen pair teach an unseen one, such as a red circle?
  gde_prim and int_prim match an image to each concept's mean by itself.
  gde_pair adds two means; gls_pair also discounts the noisy directions.

models:
  dinov2-s: {encoder: transformers, name: facebook/dinov2-small, pooling: cls}

datasets:
  shapes: {format: shapes}

experiments:
  # Things to try: `shots: [1, 4, all]`, `seeds: 5`, `whitening: [none, paper]`, or the method `linear_probe`.
  pairs:
    geometry: spherical
    shots: 1
    seeds: 1
    methods: [gde_prim, int_prim, gde_pair, gls_pair]
