"""The known reasons why one of our numbers may differ from the paper's."""

from collections.abc import Iterator

from orchestrator.report.paper import Figure, named_weights, paper_sweep
from orchestrator.runs.scores import Score
from tasks.datasets.published import BENCHMARKS


def differences(score: Score, figure: Figure) -> list[str]:
    """Those that apply to a score and the figure that it is compared with."""
    found = (*doubts(score, figure), *_of_the_sweep(score, figure), *_of_the_method(score, figure))
    return [text for applies, text in found if applies]


def doubts(score: Score, figure: Figure) -> Iterator[tuple[object, str]]:
    """Whether the data or the model may not be the paper's at all, and why."""
    images, published = score.data.get("images"), BENCHMARKS[figure.key[1]]
    yield (
        images and images != {split: counts[0] for split, counts in published.counts.items()},
        f"This copy of {published.title} has other numbers of images than the published one.",
    )
    yield not named_weights(score), "A model is read from a file, and only its name says that it is the paper's."


def _of_the_sweep(score: Score, figure: Figure) -> Iterator[tuple[object, str]]:
    (_, dataset, model, *_), paper = figure.key, paper_sweep()
    yield (
        score.spec.get("preprocess") != paper.models[model].model_dump(mode="json")["preprocess"],
        "The paper squashes every image to 256, crops 224 and uses ImageNet's statistics. This sweep does not say so.",
    )
    ours, theirs = score["prompts"], paper.prompts_for("main", dataset).model_dump()
    yield (
        ours and any(ours[key] != theirs[key] for key in ours if key != "underscores"),
        "The prompts are not the paper's.",
    )
    yield (
        ours and dataset == "vaw-czsl" and ours["underscores"] != theirs["underscores"],
        "The paper leaves underscores in prompts. This run has spaces.",
    )


def _of_the_method(score: Score, figure: Figure) -> Iterator[tuple[object, str]]:
    task, dataset, model, geometry, weighting, whitening, method = figure.key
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
        geometry == "hyperbolic",
        "The paper takes tangent cosines of ambient coordinates, uses curvature 0.1 in scores and 1 in weights, and "
        "normalises zs_prim's texts. orch uses the Lorentz product and the checkpoint's curvature.",
    )
    yield (
        geometry == "euclidean" and whitening != "none",
        "The paper's Euclidean whitening rotates to the principal axes. orch's is symmetric.",
    )
    yield (
        dataset == "ut-zappos" and method == "zs_prim",
        "The paper turns a label's dots into spaces in pair prompts only. orch does in all.",
    )
    yield (
        task == "robustness" and method == "gde_prim",
        "The paper aligns these weights with pair texts recomposed from several wordings. orch uses the pair's text.",
    )
    yield (
        task == "robustness" and weighting,
        "The paper says that it uses no group labels, but these weights balance the groups, there and here.",
    )
    yield figure.metric.startswith("corr"), "The paper calls this Pearson's correlation. It is the RV coefficient."
    yield (
        figure.metric.startswith("mi_"),
        "mi_obj_attr is a property of the split, not of the model. The other two saturate with few seen pairs.",
    )
    yield figure.table == 4 and dataset == "vaw-czsl", "The paper's Table 4 calls this dataset AWA."
