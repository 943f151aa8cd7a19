"""The known reasons why a run's number may differ from the paper's. `docs/paper.md` explains each in full."""

from collections.abc import Iterator

from orchestrator.report.paper import PublishedNumber, is_exchanged, named_weights, paper_sweep
from orchestrator.runs.scores import Score
from tasks.datasets.labels import PromptKind
from tasks.datasets.prompts import Prompts
from tasks.datasets.published import BENCHMARKS


def differences(score: Score, target: PublishedNumber) -> list[str]:
    """Return the reasons that may explain a difference between a score and a published number."""
    return [*doubts(score, target), *_sweep_differences(score, target), *_method_differences(score, target)]


def doubts(score: Score, target: PublishedNumber) -> Iterator[str]:
    """Yield why the published figure is doubtful, or why the dataset or the model may not be the paper's at all."""
    if is_exchanged(target):
        yield (
            "The paper's Table 2 seems to exchange the whitened hm of gde_pair and int_prim: with CLIP-L and DINOv2-L, "
            "orch's values fit its figures only the other way round. They are compared as printed."
        )
    images, published = score.data["images"], BENCHMARKS[target.key[1]]
    if images and images != {split: counts[0] for split, counts in published.counts.items()}:
        yield f"This copy of {published.title} has other numbers of images than the published one."
    if not named_weights(score):
        yield "A model is a plug-in or is read from a file, so only its name says that it is the paper's."


def _sweep_differences(score: Score, target: PublishedNumber) -> Iterator[str]:
    """Yield how the preprocessing, the precision and the prompts differ from the paper's."""
    (_, dataset, model, *_), paper = target.key, paper_sweep()
    ours = score.entry("model").get("preprocess") or {}
    theirs = paper.models[model].model_dump(mode="json")["preprocess"]
    if ours and not ours["as_stored"]:
        yield "The paper ignores EXIF orientation and transparency. This sweep lacks `preprocess: {as_stored: true}`."
    if any(ours.get(key) != value for key, value in theirs.items() if key not in ("as_stored", "background")):
        yield "The paper squashes images to 256, crops 224 and uses ImageNet's statistics. This sweep does not say so."
    if score.weights.get("precision") in ("float16", "bfloat16"):
        yield "The paper embeds images in float32, and this run in half precision. `precision: float32` changes that."
    if score["prompts"] and _has_other_prompts(score, paper.prompts_for("main", dataset)):
        yield "The prompts are not the paper's."


def _has_other_prompts(score: Score, theirs: Prompts) -> bool:
    """Return whether a score's prompts differ from the authors' in a template or in the words for a label."""
    ours = Prompts.model_validate(score["prompts"])
    kinds: list[PromptKind] = ["pair"]
    if score["method"] == "zs_prim":
        kinds = ["attr", "obj"] if score["world"] else ["obj"]
    _, attrs, objs = score.run.test_images(score["model"], score["dataset"]) or (None, [], [])
    labels = {"pair": attrs + objs, "attr": attrs, "obj": objs}
    return any(
        getattr(ours, kind) != getattr(theirs, kind)
        or ours.words(kind, labels[kind]) != theirs.words(kind, labels[kind])
        for kind in kinds
    )


def _method_differences(score: Score, target: PublishedNumber) -> Iterator[str]:
    """Yield where orch's formulas or terms differ from the paper's."""
    task, dataset, model, geometry, weighting, whitening, method = target.key
    if model == "dinov2-l":
        yield "The paper pools DINOv2's patches by each image's true label, on test images too. orch never does."
    if geometry == "hyperbolic":
        if score["base_point"] == "weighted" and method != "int_prim":
            yield "The paper takes the hyperbolic base point unweighted. This cell's is weighted."
        if score["base_point"] != "authors" and method == "gde_pair":
            yield "The paper adds the mean tangent vector to each hyperbolic pair, as `base_point: authors` does."
        if weighting:
            yield "The paper stops each hyperbolic mean after 10 steps. orch's have converged."
        if whitening != "none":
            yield "The paper centres hyperbolic whitening at the Lorentz centroid, and orch at the Fréchet mean."
        yield "The paper's hyperbolic scores use ambient cosines, fixed curvatures and normalised texts. orch's do not."
    if geometry == "euclidean" and whitening != "none":
        yield "The paper's Euclidean whitening rotates to the principal axes. orch's is symmetric."
    if task == "robustness" and method == "gde_prim":
        yield "The paper aligns these weights with pair texts recomposed from primitives. orch uses the pair's text."
    if task == "robustness" and weighting:
        yield "The paper says that it uses no group labels, but these weights balance the groups, there and here."
    if target.metric.startswith("corr"):
        yield "The paper calls this Pearson's correlation. It is the RV coefficient."
    if target.metric == "mi_obj_attr":
        yield "mi_obj_attr is a property of the split, not of the model."
    if target.metric in ("mi_obj_pair", "mi_attr_pair"):
        yield "The paper takes more canonical correlations than exist, so rounding error can decide its value."
    if target.table == 4 and dataset == "vaw-czsl":
        yield "The paper's Table 4 calls this dataset AWA."
