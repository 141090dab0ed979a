"""Finds the checkpoints that hold NaN or Inf, for ``nanguard check``.

It imports no torch, runs no pickled code and never loads a whole file. In the order of the work: ``_search``
finds the files, with ``_layouts``. ``_formats`` opens each, with ``_torch_files`` and ``_pickles``.
``_walk`` lists its tensors, and ``_tensors`` counts their NaN and Inf. ``_rules`` says which
are harmless, and ``_check`` gives the file's verdict. ``_order`` picks the newest clean checkpoint.
"""
