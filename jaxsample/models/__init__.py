"""Energy-based models and their Gibbs sweeps."""
