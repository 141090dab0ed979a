"""Tests on the stand-in accelerator. ``test_on_standin.py`` runs them."""
