"""The paper's estimator: estimate the density, then match the Fokker-Planck equation at points."""
