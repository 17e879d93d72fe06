"""Locating pretrained checkpoints and loading their tokenizers. It does not import torch."""
