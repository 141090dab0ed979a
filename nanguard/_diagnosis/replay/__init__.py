"""Runs a kept call again under the tracer, and leaves the training run as it was.

``run`` does the replay, inside the ``sandbox``. That relies on ``containment`` to undo writes to tensors and
to stop harmful ops, and on ``python_state`` to undo changes to Python objects.
"""
