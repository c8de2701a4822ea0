"""Context-free grammars in each dialect, lowered to the IR."""
