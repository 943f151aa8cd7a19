"""The known reasons why a run's number may differ from the paper's.

Each check yields `(applies, text)` tuples. The text is shown only if `applies` is truthy.
"""

from collections.abc import Iterator

from orchestrator.report.paper import PublishedNumber, is_exchanged, named_weights, paper_sweep
from orchestrator.runs.scores import Score
from tasks.datasets.labels import PromptKind
from tasks.datasets.prompts import Prompts
from tasks.datasets.published import BENCHMARKS


def differences(score: Score, target: PublishedNumber) -> list[str]:
    """Return the reasons that may explain a difference between a score and a published number."""
    checks = (*_sweep_differences(score, target), *_method_differences(score, target))
    return [*doubts(score, target), *(text for applies, text in checks if applies)]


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


def _sweep_differences(score: Score, target: PublishedNumber) -> Iterator[tuple[object, str]]:
    """Yield the checks for preprocessing, precision and prompts that differ from the paper's."""
    (_, dataset, model, *_), paper = target.key, paper_sweep()
    ours = score.entry("model").get("preprocess") or {}
    theirs = paper.models[model].model_dump(mode="json")["preprocess"]
    yield (
        ours and not ours["as_stored"],
        "The paper ignores EXIF orientation and transparency. This sweep lacks `preprocess: {as_stored: true}`.",
    )
    yield (
        any(ours.get(key) != value for key, value in theirs.items() if key not in ("as_stored", "background")),
        "The paper squashes every image to 256, crops 224 and uses ImageNet's statistics. This sweep does not say so.",
    )
    yield (
        score.weights.get("precision") in ("float16", "bfloat16"),
        "The paper embeds images in float32, and this run in half precision. `precision: float32` changes that.",
    )
    yield _has_other_prompts(score, paper.prompts_for("main", dataset)), "The prompts are not the paper's."


def _has_other_prompts(score: Score, theirs: Prompts) -> bool:
    """Return whether a score's prompts differ from the authors' in a template or in the words for a label."""
    if not score["prompts"]:
        return False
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


def _method_differences(score: Score, target: PublishedNumber) -> Iterator[tuple[object, str]]:
    """Yield the checks for places where orch's formulas or terms differ from the paper's."""
    task, dataset, model, geometry, weighting, whitening, method = target.key
    yield (
        model == "dinov2-l",
        "The paper pools DINOv2's patches with each image's true label, on test images too. orch takes their plain "
        "mean, and for zero-shot scores pools by each candidate's text.",
    )
    yield (
        geometry == "hyperbolic" and score["base_point"] == "weighted" and method != "int_prim",
        "The paper takes the hyperbolic base point unweighted. This cell's is weighted.",
    )
    yield (
        geometry == "hyperbolic" and score["base_point"] != "authors" and method == "gde_pair",
        "The paper adds the mean tangent vector to each hyperbolic pair, as `base_point: authors` does.",
    )
    yield (
        geometry == "hyperbolic" and weighting,
        "The paper stops each hyperbolic mean after 10 steps. orch's have converged.",
    )
    yield (
        geometry == "hyperbolic" and whitening != "none",
        "The paper centres hyperbolic whitening at the Lorentz centroid, and orch at the Fréchet mean.",
    )
    yield (
        geometry == "hyperbolic",
        "The paper takes tangent cosines of ambient coordinates, uses curvature 0.1 in scores and 1 in weights, and "
        "normalises zs_prim's texts. orch uses the Lorentz product and the checkpoint's curvature.",
    )
    yield (
        geometry == "euclidean" and whitening != "none",
        "The paper's Euclidean whitening rotates to the principal axes. orch's is symmetric.",
    )
    yield (
        task == "robustness" and method == "gde_prim",
        "The paper aligns these weights with pair texts recomposed from their primitives. orch uses the pair's text.",
    )
    yield (
        task == "robustness" and weighting,
        "The paper says that it uses no group labels, but these weights balance the groups, there and here.",
    )
    yield target.metric.startswith("corr"), "The paper calls this Pearson's correlation. It is the RV coefficient."
    yield target.metric == "mi_obj_attr", "mi_obj_attr is a property of the split, not of the model."
    yield (
        target.metric in ("mi_obj_pair", "mi_attr_pair"),
        "The paper's code takes more canonical correlations than the primitives span, so that rounding error can "
        "decide its value. orch takes only those that exist, which are all 1 if seen pairs are fewer than dimensions.",
    )
    yield target.table == 4 and dataset == "vaw-czsl", "The paper's Table 4 calls this dataset AWA."
