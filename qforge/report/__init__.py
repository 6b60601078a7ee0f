"""Shows a build to people: the console and TensorBoard."""
