"""What is fitted on the training images: weights, whitening and primitives."""
