"""Splits a factor over time. Each rewrite finds its regions from the factor rules alone, and folds them into loops.

In `down(gelu(up(x)))` the rows of `x` pass through all three ops. A loop over them holds one chunk of the wide hidden
tensor at a time, and stores only the narrow result.

head     the widest tensors, those after the last matmul, with their backward run early
batch    the whole step along its rows, with its backward run early
stages   each stretch between two narrow points, with a second loop in backward that recomputes it
weights  the gradient of a large weight along its rows, each piece of which is used up at once

AutoChunk (Zhao et al., https://arxiv.org/abs/2401.10652) searches for such regions for inference. The head is the
fused linear cross-entropy of Liger Kernel (Hsu et al., https://arxiv.org/abs/2410.10989), for any loss.
"""
