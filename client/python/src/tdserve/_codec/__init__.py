"""Values to and from the messages that carry them. Nothing here makes a call."""
