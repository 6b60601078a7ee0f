"""Many builds from one command. Hydra's sweepers choose the trials and its launchers start them."""
