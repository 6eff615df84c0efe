"""A study: from a feature folder and a column to scores, a report and a saved model."""
