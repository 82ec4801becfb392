"""The command lines of upstream's test programs, one module for each syntax."""
