"""Protection by structure: the types that values need because of what they mean, known before any data."""
