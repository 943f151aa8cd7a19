# Every table and figure of "Compositionality with Primitives" (Vaish et al., arXiv 2610.29811), and two more ablations.
# Set ORCH_DATA to the folder that holds the datasets. The manual says how to get them, and how orch differs.
name: paper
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

# Cells that experiments share run once.
experiments:
  # Table 1, and the unwhitened columns of Table 2.
  main:
    datasets: &compositional [mit-states, vaw-czsl, clothing16k, ut-zappos]
    weighting: alignment
    temperature: &temperature 0.09

  # Table 2. The unwhitened cells with the same weights show what whitening alone does.
  whitening:
    models: &curved [clip-l, clip-b, meru-b, hycoclip-b]
    datasets: ut-zappos
    weighting: uniform
    whitening: [none, paper]
    shrinkage: 0.1
    methods: &fitted [gde_pair, gde_prim, int_prim]
  # In Euclidean space the paper does not shrink, which suits only a dataset with far more images than dimensions.
  whitening-euclidean:
    models: dinov2-l
    datasets: ut-zappos
    weighting: uniform
    whitening: [none, paper]
    shrinkage: 0
    methods: *fitted

  # Table 3.
  robustness:
    task: robustness
    datasets: &grouped [waterbirds, celeba]
    weighting: alignment
    temperature: *temperature

  # Table 4.
  dinov2-geometry:
    models: dinov2-l
    datasets: &large [mit-states, vaw-czsl]
    geometry: [euclidean, spherical]
    weighting: alignment
    temperature: *temperature
    methods: *fitted

  # Table 5.
  separation:
    task: analysis
    datasets: *compositional
    weighting: alignment
    temperature: *temperature

  # Table 6.
  weighting:
    datasets: *large
    weighting: [alignment, uniform]
    temperature: *temperature
    methods: gde_prim

  # Tables 7 and 8: attr_acc, obj_acc, seen and pair_acc of the main cells.
  extended:
    datasets: *compositional
    weighting: alignment
    temperature: *temperature

  # Figure 3. Its weights come from the prompts before whitening, and are uniform after it.
  variance:
    task: analysis
    datasets: *compositional
    weighting: alignment
    temperature: *temperature
    intrinsic_variance: true
  variance-whitened:
    task: analysis
    models: *curved
    datasets: *compositional
    weighting: uniform
    whitening: paper
    shrinkage: 0.1
    intrinsic_variance: true
  variance-whitened-euclidean:
    task: analysis
    models: dinov2-l
    datasets: *compositional
    weighting: uniform
    whitening: paper
    shrinkage: 0
    intrinsic_variance: true

  # Figures 4 and 5.
  radii:
    task: analysis
    models: &hyperbolic [meru-b, hycoclip-b]
    datasets: *compositional
    weighting: alignment
    temperature: *temperature

  # Not in the paper: the authors take the hyperbolic base point unweighted, and the spherical one weighted.
  # `authors` also composes pairs as their code does, which changes gde_pair alone.
  base-point:
    models: *hyperbolic
    datasets: *compositional
    weighting: alignment
    temperature: *temperature
    base_point: [weighted, unweighted, authors]
    methods: *fitted

  base-point-robustness:
    task: robustness
    models: *hyperbolic
    datasets: *grouped
    weighting: alignment
    temperature: *temperature
    base_point: [weighted, unweighted]
    methods: [gde_prim, int_prim]

  # Not in the paper: robustness with weights that use no group labels.
  robustness-without-groups:
    task: robustness
    datasets: *grouped
    weighting: sample
    methods: [gde_prim, int_prim]
