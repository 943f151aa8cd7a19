# The baselines on frozen encoders that a new method should beat. Add yours to `methods`, and make the tables with:
#   orch table baselines --experiment pairs --rows model,method --columns dataset,world --metric hm_field,auc_field
#   orch table baselines --experiment robustness --rows model,method,weighting --metric avg_acc,worst_group_acc
# Every setting is chosen on `val`. The models, datasets and prompts are those of paper.yaml, so both share embeddings.
name: baselines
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
  # With no `weighting`, gde_pair gives each seen pair the same mass, and the others treat all training images alike.
  pairs:
    datasets: [mit-states, ut-zappos, vaw-czsl, clothing16k]
    world: [open, closed]
    methods: [zs_pair, gde_pair, knn, ridge_probe, linear_probe, gls_pair, fused_pair]

  # Of these weightings, only `uniform` reads the training images' group labels.
  robustness:
    task: robustness
    datasets: [waterbirds, celeba]
    weighting: [sample, class, afr, uniform]
    methods: [zs_prim, int_prim, linear_probe]
