"""The paper's method in plain PyTorch. `variants.py` has Algorithm 1, `losses.py` its equations."""
