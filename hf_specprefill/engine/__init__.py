"""The long-lived engine of a model: its view, its passes, the state of sequences, and the kept prefixes."""
