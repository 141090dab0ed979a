"""Kernels, looks at the gradients, the ranks' agreement, and audits."""
