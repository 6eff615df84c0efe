"""The deep fusion models and their baselines, all trained as stacks of batched weights."""
