"""One proximal solver in torch, for a batch of problems at once.

Every tensor leads with two batch axes, (sets, settings): the training sets of a search, and the settings
tried on each. An axis of length 1 is shared. Weights are (sets, settings, outputs, features) and scores
are (sets, settings, outputs, rows), with one output for two classes and one per class otherwise.
"""
