"""The replay, the limits and the report."""
