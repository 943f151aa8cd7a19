# What orch adds to the paper, on the paper's datasets, with each model's own preprocessing and orch's default prompts.
name: beyond
cluster: ../cluster.yaml  # to run on this machine, pass --local

models:
  clip-l:
    encoder: open_clip
    name: ViT-L-14
    pretrained: openai
    quick_gelu: true
  dinov2-l: {encoder: talk2dino, name: facebook/dinov2-with-registers-large}
  clip-b: {encoder: meru, checkpoint: "hf://avik-pal/hycoclip/clip_vit_b.pth"}
  meru-b: {encoder: meru, checkpoint: "hf://avik-pal/hycoclip/meru_vit_b.pth"}
  hycoclip-b: {encoder: meru, checkpoint: "hf://avik-pal/hycoclip/hycoclip_vit_b.pth"}

datasets:
  mit-states: {format: czsl, path: "${ORCH_DATA:-../data}/mit-states"}
  ut-zappos: {format: czsl, path: "${ORCH_DATA:-../data}/ut-zappos"}
  vaw-czsl: {format: czsl, path: "${ORCH_DATA:-../data}/vaw-czsl"}
  clothing16k: {format: czsl, path: "${ORCH_DATA:-../data}/clothing16k"}
  waterbirds:
    format: waterbirds
    path: "${ORCH_DATA:-../data}/waterbirds"
    prompts:
      pair: "This is a {attr} background. This is a picture of a {obj}."
      attr: "This is a {attr} background."
      obj: "This is a picture of a {obj}."
  celeba:
    format: celeba
    path: "${ORCH_DATA:-../data}/celeba"
    prompts:
      pair: "A photo of a {attr}. A photo of a celebrity with {obj} hair."
      attr: "A photo of a {attr}."
      obj: "A photo of a celebrity with {obj} hair."

experiments:
  # Least squares beside the paper's methods, also with two and three guesses.
  least-squares:
    datasets: &compositional [mit-states, vaw-czsl, clothing16k, ut-zappos]
    whitening: [none, paper]
    methods: [gde_pair, gde_prim, int_prim, gls_pair]
    top_k: [1, 2, 3]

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
    methods: [gde_pair, gls_pair]

  robustness:
    task: robustness
    datasets: [waterbirds, celeba]
    weighting: [uniform, sample]
    methods: [zs_prim, gde_prim, int_prim, gls_pair]
