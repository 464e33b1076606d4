"""What ops compute, as frozen values, and what each GPU can run."""
