"""Updates of one block of a Gibbs sweep."""
