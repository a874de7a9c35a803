"""One module for each command. They join training and results, which do not know each other."""
