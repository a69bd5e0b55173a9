"""Runs the model's Python on every call, and notes each torch call on a tape in place of making it.

    def forward(self, x):                   #   linear(input, weight, bias) -> 0
        h = self.layer(x)                   #   mul(0, 0.9)                 -> 1
        self.last = h * self.decay          #   sum(1)                      -> 2
        return self.last.sum()              #   outputs: 1, 2

Each call is answered with a `StandIn`, which has a shape and no memory. Whatever Python read on its way shows in the
tape, so a plan that was made from a like tape computes what this call means. When the plan has run, the stand-ins that
Python still holds, as its result or anywhere else, become real tensors.
"""
