"""The parts of the benchmark. Each one drives contenders and yields results."""
