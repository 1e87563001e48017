"""The CUDA back end. Importing it needs no GPU and none of the CUDA packages."""
