"""Long random runs, with any mix of options, of faults and of changes to the loop.

``plans`` draws a run, ``training`` is the user's code that carries it out, ``oracle`` does the same with no
guard, and ``promises`` runs the two side by side and compares them after every step.
``frequent_faults`` draws plainer runs, which every framework can carry out.
"""
