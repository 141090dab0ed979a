"""Skips for tests that need what only some torch releases have."""

import pytest
import torch

needs_torchscript = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no TorchScript"
)
