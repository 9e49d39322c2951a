"""Generators of PGM-style and RAVEN-style problems. `problems` is the entry point; see docs/generators.md."""
