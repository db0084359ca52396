"""From a batch to losses and validation scores."""
