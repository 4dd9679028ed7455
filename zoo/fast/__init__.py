"""Speed, applied to a finished model. The reference modules know nothing of it."""
