"""The cpu back end: the extension's kernels, matrix products, and the tape that replays them."""
