"""The C files that a command reads: listing, exclusion, changed lines, and a cache of their results."""
