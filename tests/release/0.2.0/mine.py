"""An encoder, a method and a weighting, written against the released plug-in interfaces."""

import numpy as np
import torch


class Colours:
    geometry = "spherical"
    preprocess = {"resize": 8, "crop": 8}

    def __init__(self, device, gains, cells=1):
        self.gains, self.cells = torch.tensor(np.loadtxt(gains), device=device), cells

    def encode_images(self, pixels):
        return torch.nn.functional.adaptive_avg_pool2d(pixels, self.cells).flatten(1) * self.gains

    def encode_texts(self, prompts):
        return np.array([np.random.RandomState(list(prompt.encode())).normal(size=12) for prompt in prompts])


class Nearest:
    def fit(self, primitives):
        assert len(primitives.points) == len(primitives.pairs) == len(primitives.weights)
        assert primitives.tangent("attr").shape == (primitives.shape[0], len(primitives.base))
        assert primitives.present("obj").all() and primitives.geometry
        self.means = {kind: primitives.intrinsic(kind) for kind in ("attr", "obj")}

    def concept_scores(self, points, kind):
        return -torch.cdist(points, self.means[kind])


class Shrunk(Nearest):
    def __init__(self, share=1.0, power=1):
        self.share, self.power = share, power

    def concept_scores(self, points, kind):
        return -torch.cdist(points, self.share * self.means[kind]) ** self.power

    def state_dict(self):
        return self.means

    def load_state_dict(self, state):
        self.means = state


class SquareRoot:
    def weights(self, points, pairs):
        return torch.bincount(pairs)[pairs] ** -0.5
