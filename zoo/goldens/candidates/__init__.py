"""Reading a port's tensors, and fitting their names and rows to a golden's."""
