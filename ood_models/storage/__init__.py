"""The artifact store, and safe ways to write large or user-named files."""
