"""Asks the installed engine which DeepGEMM calls it makes, by running it on the dry device."""
