"""How results show themselves, in a notebook and in a terminal."""
