"""A result as people read it: in the terminal, in Markdown and in pictures."""
