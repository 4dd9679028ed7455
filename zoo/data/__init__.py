"""The one reader of users' rows: files, lists and typed tables."""
