"""The backbone that runs the models of transformers. It has no code for one model type."""
