"""The values of CUDA's fused attention kernels, which the CPU does not have.

As on a GPU, dropout's mask follows from the seed that forward returns and from the place in this call's tensors, and
backward relies on forward's log-sum-exp. So a plan that mixes up either gets wrong gradients here too.
"""

import math

import torch

from tests.mockgpu.host import next_seed, on_host


def forward(given):
    """A function that writes the values into the real kernel's results, which pad the log-sum-exp in their own ways."""
    seed = next_seed()
    scores = _scores(given)
    attended = (scores.softmax(-1).nan_to_num(0) * _kept(given, scores, seed)) @ _for_each_head(given, "value")

    def write(results):
        on_host(results["output"]).copy_(attended)
        statistics = results.get("logsumexp", results.get("log_sumexp"))
        if statistics is not None and statistics.numel():
            _rows(on_host(statistics), scores).copy_(scores.logsumexp(-1))
        if given["dropout_p"]:
            _as_seed(on_host(results.get("philox_seed", results.get("rng_state")))).fill_(seed)

    return write


def backward(given):
    gradient, scores = given.get("grad_out", given.get("grad_out_")), _scores(given)
    kept = _kept(given, scores, int(_as_seed(given["philox_seed"])) if given["dropout_p"] else 0)
    weights = (scores - _rows(given["logsumexp"], scores)[..., None]).exp().nan_to_num(0)
    of_weights = gradient @ _for_each_head(given, "value").mT * kept
    of_scores = weights * (of_weights - (gradient * given["out"]).sum(-1, keepdim=True))
    of_query = of_scores @ _for_each_head(given, "key") * _scale(given)
    of_key, of_value = (
        each.unflatten(1, (given["key"].shape[1], -1)).sum(2)
        for each in (of_scores.mT @ given["query"] * _scale(given), (weights * kept).mT @ gradient)
    )
    return of_query, of_key, of_value, of_scores


def _scores(given):
    scores = given["query"] @ _for_each_head(given, "key").mT * _scale(given)
    if given.get("attn_bias") is not None:
        scores = scores + given["attn_bias"]
    if given["is_causal"]:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -math.inf)
    return scores


def _kept(given, scores, seed):
    if not given["dropout_p"]:
        return 1
    draws = torch.rand(scores.shape, generator=torch.Generator().manual_seed(seed), device="cpu")
    return (draws >= given["dropout_p"]) / (1 - given["dropout_p"])


def _for_each_head(given, name):
    return given[name].repeat_interleave(given["query"].shape[1] // given[name].shape[1], 1)


def _scale(given):
    return given["query"].shape[-1] ** -0.5 if given["scale"] is None else given["scale"]


def _rows(padded, scores):
    return padded.flatten(2)[..., : scores.shape[2]]


def _as_seed(state):
    return state.view(-1).view(torch.int64)[0]
