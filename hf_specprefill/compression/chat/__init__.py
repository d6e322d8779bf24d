"""Chats: reading their contents from messages or from token ids, and the one policy that shortens both."""
