"""Users' genotype files: reading them, and matching their samples to participants."""
