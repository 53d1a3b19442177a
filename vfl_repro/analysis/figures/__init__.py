"""The papers' figures: measures of records, verdicts on claims, plots, tables and their files."""
