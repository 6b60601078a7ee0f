"""Methods that fit one layer at a time from second-order statistics, with no training."""
