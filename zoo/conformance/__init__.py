"""The suite of cases for ports, and the command that runs a port over it."""
