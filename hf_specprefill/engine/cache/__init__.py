"""What the layers remember of sequences, during a request and after it."""
