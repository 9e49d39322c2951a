"""Scoring, accuracy and audits."""
