"""A file for each family of models. Every `Family` that a file here defines is found, with no list to keep."""
