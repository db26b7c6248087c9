"""Samplers that vary the inverse temperature: annealing, parallel tempering and AIS."""
