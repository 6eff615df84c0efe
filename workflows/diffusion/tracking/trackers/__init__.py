"""One module per tracker, named as in ``settings.TRACKERS``, with ``prepare(models) -> Tracker``."""
