"""Predicting and scoring evaluation sets."""
