"""Hidden states and delays: state-space models, fitted to one step ahead or to free runs."""
