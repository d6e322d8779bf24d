"""Hands the call to the installed hf-specprefill package."""

from hf_specprefill.integration.hub_entry import generate

__all__ = ["generate"]
