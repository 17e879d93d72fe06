"""Taskonomy (Zamir et al. 2018): select the source tasks to label within a budget."""
