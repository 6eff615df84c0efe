"""The cohort workflow."""
