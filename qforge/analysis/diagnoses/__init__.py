"""Says why a model lost accuracy, and which settings bring it back."""
