"""A canonical graph and its plan, in the forms that other tools read."""
