"""Programs that make the models and inputs of the benchmarks, and measure nothing."""
