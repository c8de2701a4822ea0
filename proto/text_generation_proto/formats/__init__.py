"""How a model writes its thinking, its answer and its calls of tools, as read from its chat template.

The shard's grammar, the router's parser and the history in a prompt all come from these descriptions.
"""
