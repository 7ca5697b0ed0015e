"""Reaching servers: channels, credentials, retries, and which server holds a name."""
