"""Generates and builds the full-size CUDA code with no GPU, and counts what a step moves.

    make cuda-check

It needs the CUDA build of torch, which brings Triton.
"""
