"""One public call for each command."""
