"""Each API reads its fields into one `Request`, and writes the events of its answers in its own form."""
