"""What ops compute, as frozen values, and what each GPU can run."""

from torchweld._ir import source as source  # its stamp must be as old as the first import of any constant
