"""From experiments to a learned SDE: paths, snapshots and the strong form."""
