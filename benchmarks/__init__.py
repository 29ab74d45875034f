"""Compare tensornormal with other libraries. Run `make bench`, or `make bench ONLY=fit`."""
