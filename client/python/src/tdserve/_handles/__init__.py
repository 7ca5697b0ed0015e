"""The objects that stand for data on a server, and the calls that their methods make."""
