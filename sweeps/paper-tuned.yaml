# The paper's main and robustness tables, with the temperature chosen on validation data over GDE's range.
# Its models, datasets and prompts are those of paper.yaml, so the two share all embeddings.
name: paper-tuned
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
    # The authors' preprocessing, which is the same for every model. Their loader ignores EXIF and transparency.
    preprocess: &authors
      {as_stored: true, resize: 256, squash: true, crop: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}
  dinov2-l: {display_name: DINOv2-L, encoder: talk2dino, name: facebook/dinov2-with-registers-large, preprocess: *authors}
  clip-b: {display_name: CLIP-B, encoder: meru, checkpoint: "hf://avik-pal/hycoclip/clip_vit_b.pth", preprocess: *authors}
  meru-b: {display_name: MERU-B, encoder: meru, checkpoint: "hf://avik-pal/hycoclip/meru_vit_b.pth", preprocess: *authors}
  hycoclip-b: {display_name: HyCoCLIP-B, encoder: meru, checkpoint: "hf://avik-pal/hycoclip/hycoclip_vit_b.pth", preprocess: *authors}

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
  main:
    datasets: [mit-states, vaw-czsl, clothing16k, ut-zappos]
    weighting: alignment
    temperature: &temperatures {tune: {low: 0.01, high: 0.30, samples: 30}}

  robustness:
    task: robustness
    datasets: [waterbirds, celeba]
    weighting: alignment
    temperature: *temperatures

  # A search draws its trials from the ranges. A grid of 5 x 6 x 5 values would take five times as many.
  whitened:
    models: clip-l
    datasets: ut-zappos
    methods: [gde_pair, gde_prim, int_prim]
    weighting: alignment
    whitening: paper
    temperature: {tune: {low: 0.01, high: 0.30, scale: log}}
    shrinkage: {tune: {low: 0.001, high: 1, scale: log}}
    strength: {tune: {low: 0.1, high: 1}}
    search: {algorithm: optuna, trials: 30, seed: 0}
