"""`make matrix` and `make resolve`: the Pythons and versions that `make test` leaves out."""
