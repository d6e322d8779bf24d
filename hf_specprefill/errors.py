"""The exception by which any layer of this package declines a model or a call."""


class Unsupported(Exception):
    """This model or call cannot be sped up exactly. The message says why."""
