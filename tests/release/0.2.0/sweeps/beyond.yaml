# What orch adds to the paper, on the paper's datasets, with the authors' prompts and each model's own preprocessing.
name: beyond
cluster: ../cluster.yaml  # to run on this machine, pass --local

# The authors' wording, and how their code writes labels into it.
prompts:
  pair: "an image of a {attr} {obj}"
  attr: "A picture of something {attr}"
  obj: "A picture of {obj}"
  in_pairs: {underscores: keep}
  in_concepts: {dots: keep, capitals: keep}

models:
  clip-l:
    display_name: CLIP-L
    encoder: open_clip
    name: ViT-L-14
    pretrained: openai
    quick_gelu: true
    layers: &layers [2, 6, 9]
  dinov2-l: {display_name: DINOv2-L, encoder: talk2dino, name: facebook/dinov2-with-registers-large, layers: *layers}
  clip-b: {display_name: CLIP-B, encoder: meru, checkpoint: "hf://avik-pal/hycoclip/clip_vit_b.pth", layers: *layers}
  meru-b: {display_name: MERU-B, encoder: meru, checkpoint: "hf://avik-pal/hycoclip/meru_vit_b.pth", layers: *layers}
  hycoclip-b: {display_name: HyCoCLIP-B, encoder: meru, checkpoint: "hf://avik-pal/hycoclip/hycoclip_vit_b.pth", layers: *layers}

datasets:
  mit-states: {format: czsl, path: "${ORCH_DATA:-../data}/mit-states"}
  ut-zappos: {format: czsl, path: "${ORCH_DATA:-../data}/ut-zappos"}
  vaw-czsl: {format: czsl, path: "${ORCH_DATA:-../data}/vaw-czsl", accept_leaks: true}
  clothing16k: {format: czsl, path: "${ORCH_DATA:-../data}/clothing16k", accept_leaks: true}
  waterbirds:
    format: waterbirds
    path: "${ORCH_DATA:-../data}/waterbirds"
    prompts:
      pair: "This is a picture of a {attr}. This is a picture of a {obj}."
      in_pairs: {phrases: {land: wood, water: port}}
  celeba:
    format: celeba
    path: "${ORCH_DATA:-../data}/celeba"
    prompts:
      pair: "A photo of a {attr}. A photo of a celebrity with {obj} hair."
      in_pairs: {phrases: {female: woman, male: man}}
      in_concepts: {phrases: {blond: blonde}}

experiments:
  # Least squares beside the paper's methods, also with two and three guesses.
  least-squares:
    datasets: &compositional [mit-states, vaw-czsl, clothing16k, ut-zappos]
    whitening: [none, paper]
    methods: [gde_pair, gde_prim, int_prim, gls_pair]
    top_k: [1, 2, 3]

  # The baselines, and the encoders' inner layers. Every model here has at least 12 blocks.
  baselines:
    datasets: *compositional
    features: [output, all]
    methods: [gls_pair, linear_probe, ridge_probe, knn]
  depth:
    datasets: *compositional
    features: [layer_2, layer_6, layer_9, output]
    methods: gls_pair
  feasibility:
    datasets: *compositional
    feasibility: [none, primitives]
    methods: [zs_prim, gde_pair, gls_pair]

  # GDE's text variant.
  texts:
    datasets: *compositional
    source: [images, texts]
    methods: [gde_pair, gde_prim, int_prim]

  few-shot:
    datasets: *compositional
    shots: [1, 4, 16, all]
    seeds: 3
    methods: [gde_pair, gls_pair, fused_pair, ridge_probe]

  robustness:
    task: robustness
    datasets: [waterbirds, celeba]
    weighting: [uniform, sample]
    methods: [zs_prim, gde_prim, int_prim, gls_pair, linear_probe, ridge_probe, knn]
