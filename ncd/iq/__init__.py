"""Verbal and number-sequence IQ questions, after the IQ10k study. Independent of the RPM models and training."""
