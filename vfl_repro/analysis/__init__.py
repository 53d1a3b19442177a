"""Statistics, figures, verdicts and reports. Reads records, and never imports torch."""
