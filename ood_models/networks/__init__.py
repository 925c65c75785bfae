"""Backbones: finding their weights, preparing their input and running them."""
