"""Testing the blocks of a Gibbs kernel against the joint density."""
