"""The science of MOOD: data, networks, detectors and metrics. It needs no running service."""
