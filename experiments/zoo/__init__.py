"""Ten real models, built for the AX650 and scored against their float selves."""
