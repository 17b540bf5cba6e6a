"""`python -m fleetlens`."""

from fleetlens.main import main

main()
