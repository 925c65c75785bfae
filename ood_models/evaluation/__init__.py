"""From features to decisions and figures: fitting, calibration, metrics and diagnostics."""
