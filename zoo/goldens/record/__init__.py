"""Running a model, and storing what it gave."""
