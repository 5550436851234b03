"""Training whose learning-rate decay certifies a Lipschitz constant."""
