"""Solvers for analogies, classification, synonyms and antonyms."""
