"""Everything that is fitted on the training images: sample weights, whitening, primitives and the regression."""
