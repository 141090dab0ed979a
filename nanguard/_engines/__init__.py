"""Libraries whose optimizers build their gradients elsewhere than in ``.grad``. None of them is imported."""
