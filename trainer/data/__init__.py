"""From a cache to batches: the split, the data order, noise and prefetching."""
