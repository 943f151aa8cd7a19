"""How well a classifier that is fitted on training images alone knows how often it is right.

Give it a table of labels with a split, and a file of their embeddings. It labels the test images of that split, and of
further splits that orch makes.
"""

import argparse
from pathlib import Path

import numpy as np

from orchestrator import PrimitiveClassifier
from tasks.datasets.labels import Labels
from tasks.datasets.table import TableSpec
from tasks.encoders.precomputed import EmbeddingFile
from tasks.model.fitted_model import Vectors

SPLITS = 10


def measure(method: str, labels: Labels, vectors: Vectors) -> tuple[float, float, float]:
    """Return the best guess's mean probability on the test images, its accuracy, and that on unseen pairs alone."""
    names, train, test = np.array(list(map(labels.names_of, labels.pairs))), labels.rows("train"), labels.rows("test")
    model = PrimitiveClassifier(method=method).fit(vectors[train], names[train])
    right = (model.predict(vectors[test]) == names[test]).all(axis=1)
    is_unseen = ~labels.mask("train").ravel()[labels.pairs[test]]
    return model.predict_proba(vectors[test]).max(axis=1).mean(), right.mean(), right[is_unseen].mean()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("labels", type=Path)
    parser.add_argument("embeddings", type=Path)
    parser.add_argument("--methods", nargs="+", default=["gls_pair"])
    options = parser.parse_args()
    table = {"format": "table", "path": str(options.labels.absolute())}
    given = TableSpec.model_validate(table).load()
    made = TableSpec.model_validate(table | {"resplit": True, "seed": list(range(SPLITS))}).load().labels
    vectors = EmbeddingFile(options.embeddings).images(given.images, None)
    for method in options.methods:
        sure, right, unseen = measure(method, given.labels, vectors)
        gaps = np.array([np.subtract(*measure(method, made.at_seed(seed), vectors)[:2]) for seed in made.repeats])
        print(
            f"{method}: probability {sure:.2f}, accuracy {right:.2f}, on unseen pairs {unseen:.2f}. On {SPLITS} other "
            f"splits the first two differ by {gaps.mean():+.2f} on average, and by under 0.1 in {sum(abs(gaps) < 0.1)}."
        )


if __name__ == "__main__":
    main()
