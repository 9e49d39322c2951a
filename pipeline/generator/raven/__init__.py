"""Matrices in the RAVEN grammar, with the answer sets of I-RAVEN, RAVEN and RAVEN-FAIR."""
