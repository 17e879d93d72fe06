"""Plain PyTorch kernels on dynamic shapes, planned on the host. They run on any device."""
