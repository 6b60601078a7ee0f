"""The one reconstruction loop behind AdaRound, BRECQ, QDrop and LSQ."""
