"""Each feature timed beside its peer. Run with `make bench`."""
