"""The process that holds a GPU: it claims sessions, steps their worlds and commits the steps."""
