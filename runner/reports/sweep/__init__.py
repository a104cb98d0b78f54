"""A sweep as people read it, and how it differs from another. All of it comes from the result files."""
