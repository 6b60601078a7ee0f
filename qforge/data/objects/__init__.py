"""The objects that a dataset's labels mark in its photos: a module for each format of label."""
