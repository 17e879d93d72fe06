"""Pretrained networks. `config.registry` loads each by its import path."""
