"""Published weights: versions of a state dict, in parts on several servers."""
