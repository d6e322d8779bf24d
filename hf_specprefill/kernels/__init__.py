"""Fast passes of a model: the packed view, its cache, and the backends that compute them."""
