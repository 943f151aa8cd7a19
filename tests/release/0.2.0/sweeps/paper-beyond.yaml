# orch's further methods, on the very embeddings that paper.yaml makes of UT-Zappos and Waterbirds with CLIP-L.
# These are candidates. `python -m benchmarks.chosen_on_val` picks each method's cell on `val`, and tests only that one.
name: paper-beyond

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
    layers: [6, 12, 18, 24]
    preprocess:
      {as_stored: true, resize: 256, squash: true, crop: 224, mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225]}

datasets:
  ut-zappos: {format: czsl, path: "${ORCH_DATA:-../data}/ut-zappos"}
  waterbirds:
    format: waterbirds
    path: "${ORCH_DATA:-../data}/waterbirds"
    prompts:
      pair: "This is a picture of a {attr}. This is a picture of a {obj}."
      in_pairs: {phrases: {land: wood, water: port}}

experiments:
  pairs:
    datasets: ut-zappos
    features: &features [output, layer_6, layer_12, layer_18, layer_24, all]
    feasibility: [none, primitives]
    methods: [gls_pair, fused_pair, linear_probe, ridge_probe, knn]

  robustness:
    task: robustness
    datasets: waterbirds
    features: *features
    methods: [gls_pair, linear_probe, ridge_probe, knn]
