"""Judges each optimizer step on all ranks, and carries out the verdict. Begin with ``step.py``."""
