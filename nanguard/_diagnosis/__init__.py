"""Finds the sample, module, op and source line behind a bad step.

``extension`` hears the core's events, and ``diagnoser`` keeps each step's ``calls``. When a step goes
wrong, ``find_cause`` tries three methods in turn:
the trace of the real step if one was running (``trace.live``), a replay of the calls under a tracer
(``replay``), and a check of the ``batch`` alone. A sharded model's last resort is a ``rerun`` by all ranks.
``hints`` words the result, ``indices`` turns rows into dataset indices, and ``capture`` saves the step.

A plain loop's loss becomes a call through its ``tape``. ``delivered`` searches the fields of a batch that
no call was given, and ``evaluations`` explains what goes wrong outside training.
"""
