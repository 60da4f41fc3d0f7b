"""Natural evolution strategies over small nets, with an optional compressor for screens."""
