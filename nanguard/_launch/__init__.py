"""The launcher guards a script with no edit to it: ``nanguard run``, and ``%load_ext nanguard``.

``command`` turns into ``python train.py``, with the options in the environment and ``boot`` on the path. Each
Python process of the run then starts in ``process``, as a notebook's kernel does through ``notebook``.
``process`` waits for the script's imports, and ``frameworks`` patches each library when it arrives. None of
these modules imports torch before the script does.

The rest is imported after torch. ``guards`` keeps track of every guard in the process. ``loops`` guards the
optimizers that no framework takes, with the models that ``discovery`` finds and the counts that ``runs``
keeps. ``unguarded`` warns of updates that no guard covers, and ``saving`` checks the weights that are saved.
"""
