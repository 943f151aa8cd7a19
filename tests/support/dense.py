"""The method as its formulas read, in float64 NumPy with the whole images-by-pairs matrix: the tests' oracle.

It shares no code with the product. Hyperbolic points have time first.
"""

import numpy as np


class Flat:
    curved = False

    def place(self, vectors):
        return vectors

    def inner(self, u, v):
        return (u * v).sum(-1)

    def length(self, v):
        return np.sqrt(np.maximum(self.inner(v, v), 0))

    def log(self, base, points):
        return points - base

    def exp(self, base, tangents):
        return base + tangents

    def similarity(self, x, y):
        return self.cosine(x[:, None], y[None])

    def cosine(self, u, v):
        lengths = self.length(u) * self.length(v)
        return np.where(lengths > 1e-12, self.inner(u, v) / np.maximum(lengths, 1e-300), 0)

    def step(self, lengths, weights):
        return 1

    def start(self, mean):
        return mean

    def mean(self, points, weights):
        weights = weights / weights.sum()
        mean = self.start(weights @ points)
        for _ in range(100_000):
            tangents = self.log(mean, points)
            if self.length(weights @ tangents) < 1e-10:
                return mean
            mean = self.exp(mean, self.step(self.length(tangents), weights) * (weights @ tangents))
        raise AssertionError("the oracle's mean did not converge")


class Sphere(Flat):
    curved = True

    def place(self, vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    start = place

    def log(self, base, points):
        across = points - (points @ base)[:, None] * base
        sine = self.length(across)[:, None]
        return across / np.maximum(sine, 1e-300) * np.arctan2(sine, (points @ base)[:, None])

    def exp(self, base, tangents):
        angle = self.length(tangents)[..., None]
        return self.place(np.cos(angle) * base + np.sin(angle) * tangents / np.maximum(angle, 1e-300))


class Hyperboloid(Flat):
    curved = True

    def __init__(self, curvature):
        self.c, self.root = curvature, np.sqrt(curvature)

    def place(self, vectors):
        return np.concatenate([np.sqrt(1 / self.c + (vectors**2).sum(-1, keepdims=True)), vectors], axis=-1)

    def origin(self, width):
        return self.place(np.zeros(width))

    def start(self, mean):
        return self.place((mean / np.sqrt(-self.c * self.inner(mean, mean)))[1:])

    def inner(self, u, v):
        return (u[..., 1:] * v[..., 1:]).sum(-1) - u[..., 0] * v[..., 0]

    def log(self, base, points):
        across = points + self.c * self.inner(base, points)[:, None] * base
        sinh = np.maximum(self.root * self.length(across)[:, None], 1e-300)
        return across * np.arcsinh(sinh) / sinh

    def exp(self, base, tangents):
        angle = np.maximum(self.root * self.length(tangents)[..., None], 1e-300)
        return self.place((np.cosh(angle) * base + np.sinh(angle) / angle * tangents)[..., 1:])

    def similarity(self, x, y):
        return self.inner(x[:, None], y[None])

    def step(self, lengths, weights):
        r = np.maximum(self.root * lengths, 1e-12)
        return 1 / (weights @ (r / np.tanh(r)))

    def boost(self, point):
        """The Lorentz transformation that takes `point` to the origin."""
        gamma, velocity = self.root * point[0], self.root * point[1:]
        space = np.eye(len(velocity)) + np.outer(velocity, velocity) / (1 + gamma)
        return np.block([[np.array([[gamma]]), -velocity[None]], [-velocity[:, None], space]])


def space_of(name, curvature=None):
    return Hyperboloid(curvature or 1.0) if name == "hyperbolic" else {"euclidean": Flat, "spherical": Sphere}[name]()


def whiten(space, points, train, shrinkage, strength):
    mean, dimension = space.mean(points[train], np.ones(train.sum())), points.shape[1] - space.curved
    if isinstance(space, Hyperboloid):
        points, mean = points @ space.boost(mean).T, space.origin(dimension)
    z = space.log(mean, points)
    covariance = z[train].T @ z[train] / (train.sum() - 1)
    average = np.trace(covariance) / dimension
    values, axes = np.linalg.eigh(covariance)
    values = np.maximum((1 - shrinkage) * values + shrinkage * average, 1e-4 * average)
    white = z @ axes @ np.diag(values ** (-strength / 2)) @ axes.T
    if space.curved:
        white *= np.sqrt((z[train] ** 2).sum() / (white[train] ** 2).sum())
    if isinstance(space, Sphere):
        white *= np.minimum(1, (np.pi - 1e-3) / space.length(white))[:, None]
    return space.exp(mean, white)


class DenseCell:
    def __init__(self, settings, embeddings, texts):
        self.labels, stored = embeddings.labels, embeddings.vectors.astype(float)
        self.train, self.test = self.labels.splits == 0, self.labels.splits == 2
        self.base_point = settings["base_point"]
        self.space = native = space_of(embeddings.geometry, embeddings.curvature)
        self.texts = {kind: native.place(table.vectors.astype(float)) for kind, table in texts.items()}
        self.points = native.place(stored)
        pairs = self.labels.pairs[self.train]
        self.concepts = dict(zip(("attr", "obj"), np.divmod(pairs, self.labels.shape[1]), strict=True))
        if settings["weighting"] is None:
            return
        self.weights = np.ones(len(pairs))
        if settings["weighting"] == "alignment":
            alignment = native.similarity(self.points[self.train], self.texts["pair"])[np.arange(len(pairs)), pairs]
        for pair in set(pairs) if settings["weighting"] != "sample" else ():
            if settings["weighting"] == "alignment":
                logits = alignment[pairs == pair] / settings["temperature"]
                self.weights[pairs == pair] = np.exp(logits - logits.max())
            self.weights[pairs == pair] /= self.weights[pairs == pair].sum()
        if settings["geometry"] != embeddings.geometry:
            self.space = space_of(settings["geometry"])
            self.points = self.space.place(stored)
            if settings["geometry"] == "hyperbolic":
                scaled = stored / np.sqrt((stored[self.train] ** 2).sum(1).mean())
                self.points = self.space.exp(self.space.origin(stored.shape[1]), np.pad(scaled, ((0, 0), (1, 0))))
        if settings["whitening"] == "paper":
            self.points = whiten(self.space, self.points, self.train, settings["shrinkage"], settings["strength"])
        base_weights = self.weights if settings["base_point"] == "weighted" else np.ones(len(pairs))
        self.base = self.space.mean(self.points[self.train], base_weights)
        self.logs = self.space.log(self.base, self.points)

    def members(self, kind):
        return [self.concepts[kind] == concept for concept in range(self.labels.shape[kind == "obj"])]

    def mean_log(self, rows):
        return np.average(self.logs[self.train][rows], axis=0, weights=self.weights[rows])

    def tangent(self, kind):
        overall = self.mean_log(slice(None))
        return np.array([self.mean_log(rows) - overall if rows.any() else 0 * overall for rows in self.members(kind)])

    def intrinsic(self, kind):
        points = self.points[self.train]
        return np.array(
            [self.space.mean(points[r], self.weights[r]) if r.any() else self.base for r in self.members(kind)]
        )

    def least_squares(self, shrinkage):
        """Test images by pairs, and by objects, from the whole design matrix and an explicit inverse."""
        attrs, objs = self.labels.shape
        logs = (self.logs @ self.space.boost(self.base).T)[:, 1:] if isinstance(self.space, Hyperboloid) else self.logs
        design = np.hstack([np.eye(attrs)[self.concepts["attr"]], np.eye(objs)[self.concepts["obj"]]])
        weights = self.weights / self.weights.sum() * len(np.unique(design, axis=0))
        weighted = design.T * weights
        effects = np.linalg.solve(weighted @ design + 0.1 * np.eye(attrs + objs), weighted @ logs[self.train])
        residuals = logs[self.train] - design @ effects
        covariance = (residuals.T * weights) @ residuals / weights.sum()
        average = np.trace(covariance) / (self.points.shape[1] - self.space.curved)
        precision = np.linalg.inv((1 - shrinkage) * covariance + shrinkage * average * np.eye(len(covariance)))

        def scores(centres):
            differences = logs[self.test][:, None] - centres
            return -np.einsum("npd,de,npe->np", differences, precision, differences) / 2

        return scores((effects[:attrs, None] + effects[attrs:]).reshape(attrs * objs, -1)), scores(effects[attrs:])

    def feasibility(self):
        seen, attrs, objs = self.labels.mask("train"), self.tangent("attr"), self.tangent("obj")
        found = np.zeros(seen.shape)
        for attr, obj in np.argwhere(~seen):
            by_obj, by_attr = (
                self.space.cosine(objs[obj], objs[seen[attr]]),
                self.space.cosine(attrs[attr], attrs[seen[:, obj]]),
            )
            found[attr, obj] = (by_obj.max() + by_attr.max()) / 2
        return found

    def term(self, method, kind):
        """Test images by concepts; minus infinity for a concept that has no primitive."""
        if method == "zs_prim":
            return self.space.similarity(self.points[self.test], self.texts[kind])
        if method == "gde_prim":
            scores = self.space.cosine(self.logs[self.test][:, None], self.tangent(kind)[None])
        else:
            scores = self.space.similarity(self.points[self.test], self.intrinsic(kind))
        return np.where([rows.any() for rows in self.members(kind)], scores, -np.inf)

    def scores(self, method, world):
        """Test images by pairs; minus infinity for a pair that is no candidate."""
        if method == "zs_pair":
            scores = self.space.similarity(self.points[self.test], self.texts["pair"])
        elif method == "gde_pair":
            sums = (self.tangent("attr")[:, None] + self.tangent("obj")[None]).reshape(-1, len(self.base))
            if self.base_point == "authors":
                sums += self.mean_log(slice(None))
            scores = self.space.similarity(self.points[self.test], self.space.exp(self.base, sums))
            present = np.outer(*([rows.any() for rows in self.members(kind)] for kind in ("attr", "obj")))
            scores[:, ~present.ravel()] = -np.inf
        else:
            scores = self.term(method, "attr")[:, :, None] + self.term(method, "obj")[:, None]
            scores = scores.reshape(len(scores), -1)
        if world == "closed":
            scores[:, ~np.isin(np.arange(scores.shape[1]), self.labels.pairs[self.train | self.test])] = -np.inf
        return scores


def dense_metrics(scores, true, seen, objects):
    """The czsl metrics of an images-by-pairs matrix, one bias at a time."""
    is_seen, images = seen[true], np.arange(len(true))
    best_seen, best_unseen = np.where(seen, scores, -np.inf).argmax(1), np.where(seen, -np.inf, scores).argmax(1)
    values = np.exp((scores - scores.max(1, keepdims=True)) / 0.07)
    values /= values.sum(1, keepdims=True)

    def thin(numbers):
        return sorted(numbers)[:: max(len(numbers) // 20, 1)]

    def curve(gaps, biases):
        right = [np.where(gaps <= bias, best_unseen, best_seen) == true for bias in sorted(biases)]
        s, u = np.array([[r[is_seen].mean(), r[~is_seen].mean()] for r in right]).T
        hm = max(2 * a * b / (a + b) if a + b else 0 for a, b in zip(s, u, strict=True))
        return 100 * hm, 100 * ((s[1:] + s[:-1]) / 2 * np.diff(u)).sum()

    gaps, top, best = (
        scores[images, best_seen] - scores[images, best_unseen],
        values[images, best_seen],
        scores.argmax(1),
    )
    metrics = {
        "seen": 100 * (best_seen == true)[is_seen].mean(),
        "unseen": 100 * (best_unseen == true)[~is_seen].mean(),
        "pair_acc": 100 * (best == true).mean(),
        "attr_acc": 100 * (best // objects == true // objects).mean(),
        "obj_acc": 100 * (best % objects == true % objects).mean(),
    }
    paper = [0, *thin((top - values[images, true])[~is_seen])]
    metrics["hm"], metrics["auc"] = curve(top - values[images, best_unseen], paper)
    field = [*thin(gaps[~is_seen & (best_unseen == true)] - 1e-4), np.inf]
    metrics["hm_field"], metrics["auc_field"] = curve(gaps, field)
    metrics["hm_exact"], metrics["auc_exact"] = curve(gaps, [-np.inf, *gaps])
    return metrics


def literal_pooled_scores(patches, queries):
    """Talk2DINO's zero-shot score of every image for every query, with each pooled vector built."""

    def unit(vectors):
        return vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)

    patches, queries = np.asarray(patches, float), unit(np.asarray(queries, float))
    weights = np.exp(np.einsum("nmd,qd->nqm", unit(patches), queries))
    return np.einsum("nqd,qd->nq", unit(weights / weights.sum(axis=2, keepdims=True) @ patches), queries)
