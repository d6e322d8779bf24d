"""The server: OpenAI's and Anthropic's APIs in front of `generate`, whose calls share their passes."""
