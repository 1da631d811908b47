"""Reference networks and stock formulas for the demo, tests and benchmarks. Not installed."""
