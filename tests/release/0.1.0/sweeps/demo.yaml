# A small sweep that needs no data: DINOv2-small on 564 drawings of coloured and patterned figures.
name: demo

models:
  dinov2-s: {encoder: transformers, name: facebook/dinov2-small, pooling: cls}

datasets:
  shapes: {format: shapes}

experiments:
  # Recognise attribute-object pairs, eight of which no training image shows.
  pairs:
    geometry: [euclidean, spherical, hyperbolic]
    weighting: [uniform, sample]
    whitening: [none, paper]
    methods: [gde_pair, gde_prim, int_prim]

  # Let Ray Tune choose how hard to whiten, on the validation images.
  tuned:
    geometry: spherical
    whitening: paper
    strength: {tune: [0.25, 0.5, 0.75, 1]}

  # Recognise the figure alone. How does its worst colour or pattern fare?
  groups:
    task: robustness
    geometry: [euclidean, spherical, hyperbolic]
    methods: [gde_prim, int_prim]

  # How spread out are the embeddings, and how independent their primitives?
  structure:
    task: analysis
    geometry: [euclidean, spherical, hyperbolic]
    whitening: [none, paper]
