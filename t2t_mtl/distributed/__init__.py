"""Process groups, and how a model and its batches are divided between ranks."""
