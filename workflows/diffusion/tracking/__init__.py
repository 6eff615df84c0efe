"""Local models, the tracking loop and the trackers."""
