"""The command line, BIDS discovery, cohort tables, studies and reports."""
