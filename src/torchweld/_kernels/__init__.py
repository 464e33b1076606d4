"""Triton kernels. Imported only once a tensor on a GPU needs one."""
