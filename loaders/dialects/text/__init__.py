"""Language models, and the text backbone that every head shares."""
