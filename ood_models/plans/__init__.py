"""Jobs checked against their data and network, so that every mistake shows before work starts."""
