"""Figures on labelled rows, the drift between two files, and calibration."""
