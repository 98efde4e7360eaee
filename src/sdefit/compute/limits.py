"""The largest inputs that sdefit accepts. Past them it refuses at once."""

MAX_STATES = 24
MAX_SNAPSHOT_STATES = 14  # rows and unknowns both grow with the square
MAX_HIDDEN = 8
MAX_CONTROLS = 24
MAX_CENTRES = 3000
MAX_COUPLED_UNKNOWNS = 8000  # in a fit to snapshots, over all outputs: 512 MB for each matrix
MAX_SIMULATED_VALUES = 500_000_000  # 4 GB of output
MAX_INNER_STEPS = 100_000  # between two output times
MAX_DENSITY_TIMES = 1000  # in one experiment: the work grows with their cube
MAX_MATCHING_POINTS = 2_000_000
MAX_FILTERED_VALUES = 50_000_000  # rows times states squared, along one path: about 6 GB
