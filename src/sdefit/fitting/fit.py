"""`fit`: from experiments to a learned SDE."""
