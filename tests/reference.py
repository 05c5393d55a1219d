"""The papers' algorithms as plain float64 loops over one sample.

Votes are a dict from `(child, parent)` to a vector, so any pattern of connections is the same
code. A parent's key ends with its type.
"""

import itertools
from collections import defaultdict

import numpy as np
from scipy.special import digamma


def squash(s):
    size = np.linalg.norm(s)
    return size**2 / (1 + size**2) * s / size


def e_squash(s):
    size = np.linalg.norm(s)
    return (1 - np.exp(-size)) * s / size


def softmax_over_parents(logits, leaky=False):
    totals = defaultdict(lambda: 0.0 if leaky else -np.inf)
    for (child, _), logit in logits.items():
        totals[child] = np.logaddexp(totals[child], logit)
    return {(child, parent): np.exp(x - totals[child]) for (child, parent), x in logits.items()}


def dynamic_routing(
    votes, iterations=3, activation=squash, leaky=False, prior=None, sharpness=None
):
    logits = {pair: float(prior[pair]) if prior else 0.0 for pair in votes}
    gains = defaultdict(lambda: 0.0 if sharpness else 1.0)
    for (_, parent), share in softmax_over_parents(dict.fromkeys(votes, 0.0)).items():
        gains[parent] += share * (sharpness or 0)
    for _ in range(iterations):
        couplings = softmax_over_parents(logits, leaky)
        sums = defaultdict(float)
        for (child, parent), vote in votes.items():
            sums[parent] += couplings[child, parent] * vote.astype("float64")
        parents = {parent: activation(s) for parent, s in sums.items()}
        for (child, parent), vote in votes.items():
            logits[child, parent] += gains[parent] * vote @ parents[parent]
    return parents, couplings


def em_routing(votes, activations, beta_u, beta_a, lambdas, floor, temperature=1, normalize=False):
    assignments = uniform = softmax_over_parents(dict.fromkeys(votes, 0.0))
    for inverse_temperature in lambdas:
        used, poses, present, logits = assignments, {}, {}, {}
        for parent in {parent for _, parent in votes}:
            children = [child for child, other in votes if other == parent]
            r = np.array([used[child, parent] * activations[child] for child in children])
            v = np.array([votes[child, parent] for child in children], "float64")
            mean = r @ v / r.sum()
            variance = r @ (v - mean) ** 2 / r.sum() + floor
            cost = r.sum() * np.sum(beta_u[parent[-1]] + 0.5 * np.log(variance))
            if normalize:
                cost /= len(mean) * sum(uniform[child, parent] for child in children)
            poses[parent] = mean
            present[parent] = 1 / (1 + np.exp(-inverse_temperature * (beta_a[parent[-1]] - cost)))
            for child, vote in zip(children, v, strict=True):
                terms = (vote - mean) ** 2 / (2 * variance) + 0.5 * np.log(2 * np.pi * variance)
                logits[child, parent] = (np.log(present[parent]) - terms.sum()) / temperature
        assignments = softmax_over_parents(logits)
    return poses, present, used


def window_pairs(grid, types, kernel, strides, parent_types):
    """Yield each child and parent of a convolutional layer, and the index of their matrix."""
    sizes = [(n - k) // s + 1 for n, k, s in zip(grid, kernel, strides, strict=True)]
    for position, kind in itertools.product(np.ndindex(*sizes), range(parent_types)):
        for slot, (*offset, child_type) in enumerate(np.ndindex(*kernel, types)):
            cell = (p * s + o for p, s, o in zip(position, strides, offset, strict=True))
            yield (*cell, child_type), (*position, kind), (slot, kind)


def as_array(values):
    keys = sorted(values)
    stacked = np.array([values[key] for key in keys])
    return stacked.reshape(*(n + 1 for n in keys[-1]), *stacked.shape[1:])


def _sums(shares, votes):
    sums = defaultdict(float)
    for (child, parent), vote in votes.items():
        sums[parent] += shares[child, parent] * vote.astype("float64")
    return sums


def self_attention_routing(votes, bias):
    """Route with the authors' attention between every two children."""
    logits = {
        (child, parent): sum(vote @ other for (_, p), other in votes.items() if p == parent)
        / np.sqrt(len(vote))
        for (child, parent), vote in votes.items()
    }
    couplings = softmax_over_parents(logits)
    sums = _sums({pair: couplings[pair] + bias[pair] for pair in votes}, votes)
    return {parent: e_squash(s) for parent, s in sums.items()}, couplings


def inverted_attention_routing(votes, gain, offset, iterations):
    """A child counts as another one in each window."""
    poses = defaultdict(lambda: np.zeros(len(gain)))
    for _ in range(iterations):
        shares = softmax_over_parents(
            {((c, p[:-1]), p): v @ poses[p] / np.sqrt(len(v)) for (c, p), v in votes.items()}
        )
        couplings = {(child, parent): share for ((child, _), parent), share in shares.items()}
        poses = {
            parent: (s - s.mean()) / np.sqrt(s.var() + 1e-5) * gain + offset
            for parent, s in _sums(couplings, votes).items()
        }
    return poses, couplings


def variational_bayes_routing(votes, activations, iterations):
    parents = {parent for _, parent in votes}
    assignments = dict.fromkeys(votes, 1 / len({parent[-1] for parent in parents}))
    for _ in range(iterations):
        used, means, costs, logits = assignments, {}, {}, {}
        r = {(child, parent): used[child, parent] * activations[child] for child, parent in votes}
        kappa = {p: 1 + sum(x for (_, other), x in r.items() if other == p) for p in parents}
        first, second = _sums(r, votes), _sums(r, {pair: v**2 for pair, v in votes.items()})
        for parent in parents:
            k, size = kappa[parent], len(first[parent])
            mean, nu = first[parent] / k, size + k
            scatter = 1 + second[parent] - k * mean**2
            pi = digamma(k) - digamma(sum(kappa[p] for p in parents if p[:-1] == parent[:-1]))
            log_det = size * np.log(2) + sum(
                digamma((nu - h) / 2) - np.log(scatter[h]) for h in range(size)
            )
            means[parent] = mean
            costs[parent] = 0.5 * np.exp(pi) * (size * np.log(2 * np.pi * np.e) - log_det)
            for (child, other), vote in votes.items():
                if other == parent:
                    distance = nu * np.sum((vote - mean) ** 2 / scatter)
                    logits[child, parent] = pi + log_det / 2 - size / (2 * k) - distance / 2
        assignments = softmax_over_parents(logits)
    return means, costs, used
