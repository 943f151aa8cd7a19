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
    layers:
    - 1
  clip:
    encoder: open_clip
    name: ./clip
  talk:
    encoder: talk2dino
    name: ./dino
    text_name: ./clip
    projection: projection.pth
  given:
    encoder: scores
    path: given.npz
datasets:
  toy:
    format: table
    path: labels.csv
  lacking:
    format: table
    path: lacking.csv
methods:
  shrunk:
    plugin: mine:Shrunk
    options:
      power: 2
      share:
        tune:
        - 0.5
        - 1.0
experiments:
  models:
    datasets: toy
    methods:
    - zs_pair
    - int_prim
  main:
    datasets: toy
    models: colours
    weighting: alignment
    world:
    - open
    - closed
    top_k: 2
  tuned:
    datasets: toy
    models: stored
    whitening: paper
    strength:
      tune:
      - 0.5
      - 1
    methods: gde_pair
  beyond:
    datasets: toy
    models: colours
    methods: gls_pair
    feasibility: primitives
    shots:
    - 2
    seeds: 2
  texts:
    datasets: toy
    models: stored
    source: texts
    methods: gde_prim
  own:
    datasets: toy
    models: stored
    weighting: mine:SquareRoot
    methods: mine:Nearest
  groups:
    datasets: toy
    task: robustness
    models: stored
    base_point: unweighted
  structure:
    datasets: toy
    task: analysis
    models: stored
  layers:
    datasets: toy
    models: dino
    features: all
    methods: gls_pair
  fused:
    datasets: toy
    models: stored
    methods: fused_pair
  options:
    datasets: toy
    models: stored
    methods: shrunk
  sample:
    datasets: toy
    models: stored
    weighting: sample
    methods:
    - gls_pair
    - linear_probe
  fallback:
    datasets: lacking
    models: stored
    methods: fused_pair
prompts:
  phrases:
    a0: a0
