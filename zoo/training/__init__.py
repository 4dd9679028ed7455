"""Fine-tuning, evaluation and calibration."""
