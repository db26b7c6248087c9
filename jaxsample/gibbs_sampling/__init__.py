"""The Gibbs kernel over user-defined blocks."""
