"""Ways to score the units of a text against a question, one file each."""
