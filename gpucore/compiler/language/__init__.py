"""The front end of the portable language: from source, by tokens and syntax, to the typed tree."""
