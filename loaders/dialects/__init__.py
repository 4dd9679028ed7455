"""One module for each file layout: its keys and its table of tensor names, for reading and for writing."""
