"""The modules behind `gpu.py`. Only those that a worker process imports need torch."""
