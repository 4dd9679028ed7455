"""Fine-tuning: the recipe, the loop, the methods, checkpoints and exporting."""
