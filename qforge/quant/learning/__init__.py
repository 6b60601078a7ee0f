"""The training loop that AdaRound, BRECQ, QDrop and LSQ share."""
