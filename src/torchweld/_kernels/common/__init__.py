"""Device functions and launch code that several kernels share."""
