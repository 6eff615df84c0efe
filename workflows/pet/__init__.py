"""The pet workflow."""
