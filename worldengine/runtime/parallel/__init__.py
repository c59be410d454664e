"""Several devices as one: a process for each, and the tensors that they exchange."""
