"""Reading and writing files: atomically, with versions, and without secrets."""
