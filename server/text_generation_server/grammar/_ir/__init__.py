"""The intermediate representation (IR) that every grammar is lowered to, and algorithms over it."""
