"""Contrastive divergence, training and gradients of expectations."""
