"""A whole block as one kernel each way, with a program for each sequence.

A sequence's T x W tile stays on the chip while the weights stream past, CHUNK rows at a time. The
residual stream, the softmax and all sums are float32. The operands of products have the type of
the packed weights: float32, which tensor cores read as TF32, or a 16-bit one.
"""
