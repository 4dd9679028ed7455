"""Golden outputs, and the comparison of a port with them."""
