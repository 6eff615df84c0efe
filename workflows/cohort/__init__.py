"""From a training set to feature matrices: confound regression, then stability selection."""
