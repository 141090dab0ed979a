"""Guards a script with no edit to it.

``command`` turns into ``python train.py``, with the options in the environment and ``boot`` on the path. So
each Python process of the run starts in ``process``, which waits for frameworks to be imported. Nothing
here imports torch before the script does.
"""
