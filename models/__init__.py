"""Everything learned across participants, as scikit-learn estimators."""
