"""Programs built on the engine: benchmarks, evaluation and training."""
