"""The CPU's code on rows that are read a block at a time: from a memory map, or on the workers of a cluster."""
