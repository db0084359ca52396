"""AdamW with stochastic rounding, and the learning rate."""
