"""Featurizers, which convert table rows to model inputs and training targets."""
