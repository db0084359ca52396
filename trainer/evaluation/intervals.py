"""Confidence intervals for the difference between two checkpoints, by inverting a paired permutation test.

Clips of one recording or group are correlated, so they form one cluster. If two checkpoints are interchangeable,
exchanging their scores on any subset of the clusters leaves the difference's distribution unchanged. The test's error
rate is then at most 5% for any statistic, any number of clusters and any cluster sizes.
"""

from collections.abc import Sequence

import numpy as np

from trainer.evaluation.statistics import Statistic

TAIL_PROBABILITY = 0.025
# With 5 clusters, equal checkpoints differ with one sign in all of them in 2 of 32 cases, which is over 5%.
MIN_CLUSTERS = 6
MAX_SUBSETS = 2047


def compute_paired_interval(
    reference: Statistic, candidate: Statistic, clusters: Sequence[str], seed: int
) -> tuple[float, float] | None:
    """Return the 95% interval of `candidate.value - reference.value`. `clusters` names each clip's cluster.

    Returns None if fewer than MIN_CLUSTERS clusters contribute to the statistic.
    """
    reference_sums = _sum_by_cluster(reference, clusters)
    candidate_sums = _sum_by_cluster(candidate, clusters)
    weights = _compute_cluster_weights(reference_sums)
    contributes = weights > 0
    if contributes.sum() < MIN_CLUSTERS:
        return None

    subsets = _choose_subsets(int(contributes.sum()), seed)
    exchanged_sums = np.tensordot(subsets, (candidate_sums - reference_sums)[contributes], 1)
    reference_total = reference_sums.sum(0)
    candidate_total = candidate_sums.sum(0)
    reference_change = reference.reduce_sums(reference_total + exchanged_sums) - reference.reduce_sums(reference_total)
    candidate_change = candidate.reduce_sums(candidate_total) - candidate.reduce_sums(candidate_total - exchanged_sums)
    # Each subset estimates the difference. For a mean, this is the subset's own mean difference.
    estimates = np.sort((reference_change + candidate_change) / 2 / (subsets @ weights[contributes]))
    tail_count = int(TAIL_PROBABILITY * (len(estimates) + 1))
    return float(estimates[tail_count - 1]), float(estimates[-tail_count])


def _sum_by_cluster(statistic: Statistic, clusters: Sequence[str]) -> np.ndarray:
    """Return the sums [clusters, parts, terms]."""
    names, cluster_indices = np.unique(clusters, return_inverse=True)
    sums = np.zeros((len(names), *statistic.sums.shape[1:]))
    np.add.at(sums, cluster_indices, statistic.sums)
    return sums


def _compute_cluster_weights(sums: np.ndarray) -> np.ndarray:
    """Return each cluster's fraction of the observations, averaged over the parts that have any."""
    counts = sums[..., -1]
    counts = counts[:, counts.any(0)]
    fractions = counts / counts.sum(0)
    return fractions.sum(1) / max(1, fractions.shape[1])


def _choose_subsets(cluster_count: int, seed: int) -> np.ndarray:
    """Return membership masks [subsets, clusters] of all non-empty subsets, or of a random sample of them."""
    if 2**cluster_count - 1 <= MAX_SUBSETS:
        return (np.arange(1, 2**cluster_count)[:, None] >> np.arange(cluster_count)) & 1
    subsets = np.random.default_rng(seed).integers(2, size=(MAX_SUBSETS, cluster_count))
    return subsets[subsets.any(1)]
