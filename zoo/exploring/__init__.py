"""The usual experiments on a model, one call each. They are built on hooks, so they work on every family."""
