"""What lies between two convolutions, for stacks of images in which each channel is a contiguous *plane*.

A ``formula`` is a chain of pointwise operators. One kernel in ``fused`` computes it a plane at a time, and hands the
result straight to a pool or to a norm's backward pass. A norm is its ``moments`` and two steps of a formula.
"""
