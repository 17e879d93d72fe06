"""What the tasks share. `config.registry` loads each family by its import path."""
