"""The settings of a build: their schema, the files and overrides that they come from, their validation."""
