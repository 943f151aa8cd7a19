name: test
models:
  colours:
    encoder: mine:Colours
    options:
      gains: gains.txt
      cells: 2
  stored:
    encoder: precomputed
    path: stored.npz
    geometry: hyperbolic
    curvature: 0.7
  dino:
    encoder: transformers
    name: ./dino
    preprocess:
      squash: true
  clip:
    encoder: open_clip
    name: ./clip
  talk:
    encoder: talk2dino
    name: ./dino
    text_name: ./clip
    projection: projection.pth
datasets:
  toy:
    format: table
    path: labels.csv
experiments:
  models:
    methods:
    - zs_pair
    - int_prim
  main:
    models: colours
    weighting: alignment
    world:
    - open
    - closed
    top_k: 2
  tuned:
    models: stored
    whitening: paper
    strength:
      tune:
      - 0.5
      - 1
    methods: gde_pair
  beyond:
    models: colours
    methods: gls_pair
    feasibility: primitives
    shots:
    - 2
    seeds: 2
  texts:
    models: stored
    source: texts
    methods: gde_prim
  own:
    models: stored
    weighting: mine:SquareRoot
    methods: mine:Nearest
  groups:
    task: robustness
    models: stored
    base_point: unweighted
  structure:
    task: analysis
    models: stored
prompts:
  phrases:
    a0: a0
