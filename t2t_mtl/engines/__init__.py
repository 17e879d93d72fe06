"""How micro-batches are shaped and launched. `config.registry` loads each engine by its import path."""
