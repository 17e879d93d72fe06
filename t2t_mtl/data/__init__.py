"""The data pipeline, from task definitions to batches. It does not import torch."""
