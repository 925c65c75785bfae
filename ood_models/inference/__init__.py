"""Running a network quickly: its device, precision and compilation."""
